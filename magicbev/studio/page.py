"""The page's controls, and what each does."""

import html
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import gradio as gr

from magicbev.data.sources import Source, open_source
from magicbev.errors import InputError
from magicbev.scene import CLASSES
from magicbev.scene.draft import TOOLS
from magicbev.studio.desk import Desk
from magicbev.workflows.workbench import Workbench

Updates = dict[Any, Any]
_STILL: dict[str, Any] = {"show_label": False, "interactive": False, "buttons": ["fullscreen"]}
_DOWNLOAD = """file => {
    if (file) Object.assign(document.createElement("a"), {href: file.url, download: file.orig_name}).click()
}"""


def _told(handler: Callable[..., Any]) -> Callable[..., Any]:
    """A mistake becomes a message. Gradio would read that as HTML."""

    @wraps(handler)
    def told(*arguments: Any, **options: Any) -> Any:
        try:
            return handler(*arguments, **options)
        except InputError as error:
            raise gr.Error(html.escape(str(error)), duration=None, print_exception=False) from None

    return told


class Page:
    """Each handler takes the values of `inputs` by their controls, and returns changes by theirs."""

    def __init__(self, bench: Workbench) -> None:
        self.bench = bench
        with gr.Blocks(analytics_enabled=False, title="magicbev studio", fill_width=True) as self.blocks:
            self.desk, self.file = gr.State(), gr.File(visible="hidden")
            with gr.Row():
                with gr.Column(scale=1, min_width=420):
                    self._editor()
                with gr.Column(scale=2):
                    self._results()
            self._connect()

    def _editor(self) -> None:
        with gr.Row(equal_height=True):
            self.source = gr.Dropdown(list(self.bench.sources), label="Scene", scale=3, filterable=False)
            self.sample = gr.Number(0, label="Sample", precision=0, minimum=0, min_width=90, visible=False)
            self.upload = gr.UploadButton("Open a scene file", file_types=[".yaml", ".yml", ".json"], min_width=130)
        self.tool = gr.Radio(list(TOOLS), value="Move", label="From above, with the car in white", info=TOOLS["Move"])
        self.label = gr.Dropdown(CLASSES, label="Class to add", filterable=False, visible=False)
        self.layout = gr.Image(elem_id="layout", alt_text="The layout from above", **_STILL | {"buttons": []})
        with gr.Row(equal_height=True):
            self.status = gr.Textbox(label="Status", show_label=False, interactive=False, lines=2, scale=4)
            self.undo = gr.Button("Undo", min_width=70)

    def _results(self) -> None:
        with gr.Row(equal_height=True):
            self.prompt = gr.Textbox(label="Prompt", scale=5, max_lines=1)
            self.seed = gr.Number(0, label="Seed", precision=0, minimum=0, min_width=90)
            self.generate = gr.Button("Generate", variant="primary", min_width=120)
        names = " and ".join(judge.name for judge in self.bench.judges)
        with gr.Row():
            self.only_changes = gr.Checkbox(label="Redraw only what changed")
            self.labels = gr.Checkbox(True, label="Labels")
            self.answers = gr.Checkbox(True, label=f"{names}: boxes red, plan blue", visible=bool(names), scale=2)
        with gr.Tabs():
            with gr.Tab("Views"):
                self.views = gr.Image(elem_id="views", alt_text="Each camera's view", format="png", **_STILL)
            with gr.Tab("Before and after"):
                gr.Markdown("The images before the last **Generate** are on the left of the handle.")
                self.compared = gr.ImageSlider(elem_id="compared", format="png", **_STILL)
            with gr.Tab("Clip"):
                with gr.Row(equal_height=True):
                    self.frames = gr.Slider(2, 40, 5, step=1, label="Frames, at most", scale=4)
                    self.play = gr.Button("Generate a clip")
                self.video = gr.Video(elem_id="clip", show_label=False, interactive=False, autoplay=True, loop=True)
        with gr.Row():
            self.save_scene, self.save_images = gr.Button("Download the scene file"), gr.Button("Download the images")
        if self.bench.painter.pipe.info.imagery == "simulator":
            gr.Markdown("This model draws the look of magicbev's simulator. For photoreal images, give `--model`.")

    def _connect(self) -> None:
        inputs = {self.desk, self.source, self.sample, self.upload, self.tool, self.label, self.prompt, self.seed}
        inputs |= {self.only_changes, self.labels, self.answers, self.frames}
        shown = [self.desk, self.layout, self.status, self.views, self.compared]
        opened = [*shown, self.prompt, self.sample, self.video]

        def on(events: list[Any], handler: Callable[..., Updates], outputs: list[Any], **options: Any) -> Any:
            options = {"show_progress": "hidden", "api_visibility": "private"} | options
            return gr.on(events, _told(handler), inputs, outputs, **options)

        on([self.blocks.load, self.source.change], self._open_source, opened)
        on([self.sample.input], self._open_sample, opened, trigger_mode="always_last")
        on([self.upload.upload], self._open_file, [*opened, self.source])
        on([self.tool.change], self._choose_tool, [self.tool, self.label])
        on([self.layout.select], self._click, shown, trigger_mode="multiple")
        on([self.undo.click], self._undo, shown)
        on([self.labels.input, self.answers.input], self._show, shown)
        slow = {"show_progress": "full", "concurrency_id": "model"}
        watched = [self.views, self.compared]
        on([self.generate.click, self.prompt.submit], self._generate, shown, show_progress_on=watched, **slow)
        on([self.play.click], self._play, [self.video], **slow)
        for button, handler in ((self.save_scene, self._save_scene), (self.save_images, self._save_images)):
            on([button.click], handler, [self.file]).success(None, self.file, js=_DOWNLOAD)

    def _open_source(self, given: Updates) -> Updates:
        if given[self.source] is None:  # a file was opened in its place
            return {self.desk: given[self.desk]}
        return self._open(given, self.bench.sources[given[self.source]], 0)

    def _open_sample(self, given: Updates) -> Updates:
        return self._open(given, self.bench.sources[given[self.source]], given[self.sample] or 0)

    def _open_file(self, given: Updates) -> Updates:
        path = Path(given[self.upload])
        try:
            return self._open(given, open_source(path), 0) | {self.source: None}
        except InputError as error:
            raise InputError(str(error).replace(str(path), path.name)) from None

    def _open(self, given: Updates, source: Source, sample: int) -> Updates:
        desk, count = Desk(*self.bench.open(source, sample)), sum(map(len, source.clips))
        number = gr.Number(sample, label=f"Sample, to {count - 1}", visible=count > 1)
        fresh = {self.desk: desk, self.prompt: desk.draft.scene.prompt, self.sample: number, self.video: None}
        return self._show(given | fresh) | fresh

    def _choose_tool(self, given: Updates) -> Updates:
        tool = given[self.tool]
        return {self.tool: gr.Radio(info=TOOLS[tool]), self.label: gr.Dropdown(visible=tool == "Add")}

    def _click(self, given: Updates, event: gr.SelectData) -> Updates:
        given[self.desk].click(given[self.tool], event.index, given[self.label])
        return self._show_layout(given)

    def _undo(self, given: Updates) -> Updates:
        given[self.desk].draft.undo()
        return self._show_layout(given)

    def _generate(self, given: Updates, progress: gr.Progress = gr.Progress()) -> Updates:  # noqa: B008
        desk, settings = given[self.desk], (given[self.prompt], given[self.seed] or 0)
        over = desk.drawing if given[self.only_changes] else None
        drawing = self.bench.draw(desk.draft, *settings, over, lambda *done: progress(done, "Denoising"))
        desk.before, desk.drawing = desk.drawing, drawing
        return self._show(given)

    def _play(self, given: Updates, progress: gr.Progress = gr.Progress()) -> Updates:  # noqa: B008
        settings = given[self.prompt], given[self.seed] or 0, int(given[self.frames])
        path = self.bench.play(
            given[self.desk].draft, *settings, lambda *done: progress(done, "Drawing", unit="frames")
        )
        return {self.video: str(path)}

    def _save_scene(self, given: Updates) -> Updates:
        return {self.file: str(self.bench.scene_file(given[self.desk].draft, given[self.prompt]))}

    def _save_images(self, given: Updates) -> Updates:
        if given[self.desk].drawing is None:
            raise InputError("There are no images yet. Generate some first.")
        return {self.file: str(self.bench.archive(given[self.desk].drawing))}

    def _show_layout(self, given: Updates) -> Updates:
        return {self.layout: given[self.desk].layout(given[self.answers]), self.status: given[self.desk].status()}

    def _show(self, given: Updates) -> Updates:
        desk, marked = given[self.desk], (given[self.labels], given[self.answers])
        before, now = (each and each.picture(*marked) for each in (desk.before, desk.drawing))
        return self._show_layout(given) | {self.views: now, self.compared: before and (before, now)}
