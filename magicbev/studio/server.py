"""Serving the page to this machine alone."""

import os
from typing import Any

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from magicbev.errors import InputError
from magicbev.storage import MAX_TYPED_BYTES
from magicbev.studio.page import Page
from magicbev.workflows.workbench import Workbench

_LOOPBACK = "127.0.0.1"
_LOOK = {
    "theme": gr.themes.Base(primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["monospace"]).set(
        checkbox_label_padding="6px 7px", checkbox_label_gap="5px", block_info_text_color="*body_text_color"
    ),
    "css": "#layout img { cursor: crosshair; }",
    "footer_links": [],
}


def serve(bench: Workbench, port: int | None = None) -> Any:
    """Start the studio, and return its Gradio page, which has `local_url` and `close`.

    Each setting is given, since Gradio would otherwise take it from the environment.
    """
    os.environ["GRADIO_TEMP_DIR"] = str(bench.out / ".served")  # by default a folder that other programs share
    blocks = Page(bench).blocks
    # A site that points its own name at this machine is refused by that name.
    guard = Middleware(TrustedHostMiddleware, allowed_hosts=[_LOOPBACK, "localhost"])
    closed = {"share": False, "ssr_mode": False, "mcp_server": False, "enable_monitoring": False}
    files = {"allowed_paths": [str(bench.out)], "max_file_size": MAX_TYPED_BYTES, "app_kwargs": {"middleware": [guard]}}
    try:
        blocks.launch(
            server_name=_LOOPBACK, server_port=port, prevent_thread_lock=True, quiet=True, **closed, **files, **_LOOK
        )
    except OSError:
        raise InputError(f"Port {port or 7860} is taken. Choose another with --port.") from None
    return blocks
