"""The pipeline: a prompt, a BEV map and 3D boxes in, consistent surround views out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from diffusers import AutoencoderKL, DiffusionPipeline, SchedulerMixin
from diffusers.image_processor import VaeImageProcessor
from diffusers.utils import BaseOutput
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image
from torch import Tensor
from transformers import CLIPTextModel, PreTrainedTokenizerBase

from magicbev import hub
from magicbev.errors import InputError, require_extra, unknown
from magicbev.generator import checkpoints, editing, loading
from magicbev.generator import latents as codec
from magicbev.generator.compiling import compile_blocks
from magicbev.generator.controlnet import BevControlNet
from magicbev.generator.conventions import LayoutFormat
from magicbev.generator.given import Given
from magicbev.generator.guidance import Guidance
from magicbev.generator.info import ModelInfo
from magicbev.generator.inputs import batch_size, gather_scenes
from magicbev.generator.layout import Layout
from magicbev.generator.sampling import Stepper
from magicbev.generator.unet import MultiViewUNet
from magicbev.scene import Crop, Scene
from magicbev.scene.doubts import doubts
from magicbev.storage import validate

logger = logging.getLogger(__name__)

Generators = torch.Generator | list[torch.Generator] | None
_OUTPUT_TYPES = ("pil", "np", "pt", "latent")


@dataclass
class MagicBEVOutput(BaseOutput):
    """`images[scene][view]`, and the final text that each scene was drawn from."""

    images: list[list[Image.Image]] | np.ndarray | Tensor
    prompts: list[str] | None = None


class MagicBEVPipeline(DiffusionPipeline):
    """Draws every camera's view of a driving scene.

    Example:
        >>> pipe = MagicBEVPipeline.from_pretrained("builtin")
        >>> out = pipe("rain, night", "crossroads", [{"label": "car", "center": [12.0, 0.0]}])
        >>> out.images[0][1].save("front.png")
    """

    # The ControlNet is left out, or it would be moved at every step.
    model_cpu_offload_seq = "text_encoder->unet->vae"
    _callback_tensor_inputs = ("latents", "noise_pred")
    draws_video = False

    def __init__(
        self,
        vae: AutoencoderKL,
        text_encoder: CLIPTextModel,
        tokenizer: PreTrainedTokenizerBase,
        unet: MultiViewUNet,
        controlnet: BevControlNet,
        scheduler: SchedulerMixin,
        info: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.register_modules(
            vae=vae,
            text_encoder=text_encoder,
            tokenizer=tokenizer,
            unet=unet,
            controlnet=controlnet,
            scheduler=scheduler,
        )
        self.info = validate(ModelInfo, info or {}, "The model's info")
        self._interrupt = self._compiled = False

    @property
    def info(self) -> ModelInfo:
        """What the checkpoint records: its imagery, rigs, image size and defaults."""
        return ModelInfo(**self.config["info"])

    @info.setter
    def info(self, info: ModelInfo) -> None:
        self.register_to_config(info=info.model_dump(mode="json"))

    @property
    def interrupt(self) -> bool:
        """Whether a callback has ended the denoising early, by setting `pipe._interrupt` as in diffusers."""
        return self._interrupt

    @property
    def latent_size(self) -> tuple[int, int]:
        """Height and width of one view's latent."""
        height, width = (side // codec.scale_factor(self.vae) for side in self.info.image_size)
        return height, width

    @property
    def layout_format(self) -> LayoutFormat:
        """How scenes become this model's layouts."""
        config, info = self.controlnet.config, self.info
        inputs = tuple(name for name in ("geometry", "overlap", "motion") if config[f"{name}_channels"])
        return LayoutFormat(
            config.convention, config.map_cells, info.image_size, info.keep_width, self.latent_size, inputs
        )

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **options: Any) -> Self:
        """Load `builtin`, a folder or a hub id, saved by magicbev or by MagicDrive.

        Args:
            device_map: a device; by default the GPU if there is one.
            dtype: by default float16 on a GPU and float32 elsewhere.
            base_model: where a MagicDrive checkpoint gets its autoencoder, text encoder and noise schedule; by
                default Stable Diffusion 1.5 on the hub.
            options: `variant`, components to use in place of the checkpoint's, and the hub's `cache_dir`,
                `force_download`, `local_files_only`, `revision` and `token`.
        """
        components, device = loading.load(pretrained_model_name_or_path, cls.draws_video, **options)
        pipe = cls(**components).to(device, silence_dtype_warnings=True)
        pipe.register_to_config(_name_or_path=str(pretrained_model_name_or_path))
        loading.lay_out(pipe.vae, pipe.unet, pipe.controlnet)
        return pipe

    @classmethod
    def download(cls, pretrained_model_name: str, **options: Any) -> str:
        """Fetch a checkpoint into the hub's cache, and return its folder."""
        return str(checkpoints.locate(pretrained_model_name, **options))

    def save_pretrained(self, save_directory: str | Path, **options: Any) -> None:
        """Save a self-contained folder, with a model card unless there is one."""
        card = Path(save_directory) / "README.md"
        card.parent.mkdir(parents=True, exist_ok=True)
        if not card.exists():
            card.write_text(self.info.model_card(), encoding="utf-8")
        with checkpoints.without_progress_bars():
            super().save_pretrained(str(save_directory), **options)

    def push_to_hub(self, repo_id: str, *, score: str | Path | None = None, **options: Any) -> None:
        """Upload what `save_pretrained` writes. The figures of a `score` folder go into the model card."""
        self.info = self.info.scored(score)
        hub.upload(self.save_pretrained, repo_id, **options)

    def set_attention_backend(self, backend: str) -> None:
        """Use one of diffusers' attention kernels, such as `xformers`, in both networks."""
        if backend == "xformers":
            require_extra("xformers", "That attention backend")
        self.unet.set_attention_backend(backend)
        self.controlnet.set_attention_backend(backend)

    def compile(self, **options: Any) -> None:
        """Compile the networks' blocks with `torch.compile`'s `options`, and on a GPU replay steps as CUDA graphs.

        The first calls wait for the compiler. Hooks on the networks do not see the steps that are replayed.
        """
        if not self._compiled:
            for model in (self.unet, self.controlnet, self.vae.decoder):
                compile_blocks(model, **options)
        self._compiled = True

    def encode_prompt(self, prompts: Sequence[str]) -> Tensor:
        """(B, tokens, C) embeddings of final texts, which are not put into the template."""
        most = self.text_encoder.config.max_position_embeddings
        ids = self.tokenizer(list(prompts), padding="max_length", max_length=most, truncation=True).input_ids
        for prompt in prompts:
            if len(self.tokenizer(prompt, verbose=False).input_ids) > most:
                logger.warning("Only the first %d tokens of this prompt count: %r", most, prompt)
        return self.text_encoder(torch.tensor(ids, device=self._execution_device))[0]

    def prepare_latents(self, scenes: int, views: int, generator: Generators, latents: Tensor | None) -> Tensor:
        """(B, V, C, h, w) starting noise. Given `latents` may lack the view axis, and then start every view."""
        shape = (self.unet.config.latent_channels, *self.latent_size)
        device, dtype = self._execution_device, self.unet.dtype
        if latents is None:
            generators = generator if isinstance(generator, list) else [generator] * scenes
            if len(generators) != scenes:
                raise InputError(f"Give one generator, or one for each of the {scenes} results. Got {len(generators)}.")
            # Scene by scene, so that a scene's noise does not depend on how many follow it.
            one = (1 if self.info.shared_noise else views, *shape)
            latents = torch.stack([randn_tensor(one, each, device, dtype) for each in generators])
        elif latents.shape not in ((scenes, *shape), (scenes, views, *shape)):
            raise InputError(f"latents must have shape {(scenes, views, *shape)}, got {tuple(latents.shape)}.")
        return latents.to(device, dtype).reshape(scenes, -1, *shape).expand(-1, views, -1, -1, -1)

    @torch.no_grad()
    def encode(self, images: Sequence[Image.Image]) -> Tensor:
        """Latents (V, C, h, w) of one scene's images, which are first cut as the model's are."""
        crops = (Crop((image.height, image.width), self.info.image_size, self.info.keep_width) for image in images)
        pixels = np.array([crop.apply(image.convert("RGB")) for crop, image in zip(crops, images, strict=True)])
        return codec.encode_pixels(self.vae, torch.from_numpy(pixels).to(self._execution_device))

    @torch.no_grad()
    def decode(self, latents: Tensor, output_type: str = "pil") -> Any:
        """Images of latents (B, V, C, h, w), a scene at a time so that memory does not grow with the batch."""
        if output_type == "latent":
            return latents
        decoded = (codec.decode(self.vae, views.to(self.vae.dtype)).float() for views in latents)
        scenes = [VaeImageProcessor().postprocess(views, output_type) for views in decoded]
        return scenes if output_type == "pil" else np.stack(scenes) if output_type == "np" else torch.stack(scenes)

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | Sequence[str] | None = None,
        bev_map: Any = None,
        boxes: Any = None,
        *,
        rig: Any = None,
        scene: Scene | Sequence[Scene] | None = None,
        layout: Layout | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        fast: bool = False,
        negative_prompt: str | Sequence[str] = "",
        num_images_per_prompt: int = 1,
        generator: Generators = None,
        latents: Tensor | None = None,
        prompt_embeds: Tensor | None = None,
        negative_prompt_embeds: Tensor | None = None,
        controlnet_conditioning_scale: float = 1.0,
        guess_mode: bool = False,
        null_camera: bool = False,
        zero_map_guidance: bool = False,
        given_latents: Tensor | None = None,
        given_views: Sequence[Sequence[int]] | Tensor = (),
        renoise_given: bool = True,
        keyframes: Tensor | None = None,
        eta: float = 0.0,
        output_type: str = "pil",
        return_dict: bool = True,
        callback_on_step_end: Callable[..., dict[str, Tensor] | None] | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
    ) -> MagicBEVOutput | tuple[Any, ...]:
        """Draw one scene or a batch. `prompt`, `bev_map`, `boxes`, `rig` and `scene` take one value or a list.

        Args:
            bev_map: a `BevMap`, a road template's name, or MagicDrive's (8, n, n) raster. None is a straight road.
            boxes: `Boxes`, or a list of mappings with `label`, `center`, and optionally `size` and `yaw`.
            rig: a `Rig`; nuScenes' by default.
            scene: all four at once. Any of them that is given as well replaces the scene's.
            layout: ready layout tensors, in place of all but the prompt.
            num_inference_steps, guidance_scale: by default the checkpoint's. Guidance of 1 or less is off.
            fast: approximate. By default half the steps, of which 30% work out the guidance that the rest reuse.
            generator: one for each result makes each independent of its batch.
            guess_mode: weight the ControlNet's residuals from 0.1 (finest) to 1, on the conditional half alone.
            null_camera: use the learned null camera. This turns guidance off.
            zero_map_guidance: give the unconditional half an empty map, so that guidance strengthens the map too.
            given_latents, given_views: scaled latents (B, V, C, h, w), and which views of each result they fix,
                or a mask (B, V, h, w) of the cells. `encode` makes such latents of images.
            renoise_given: noise those views afresh before each step, or else only steer them by the first noise.
            keyframes: a table (F, K) that makes each F scenes one clip. `MagicBEVVideoPipeline` passes it.
            output_type: `pil`, `np` (B, V, H, W, 3) or `pt` (B, V, 3, H, W) in 0..1, or `latent`.
            callback_on_step_end: called as `(pipe, index, timestep, tensors)`; may return new `latents`.
        """
        # 1. Check.
        info, device = self.info, self._execution_device
        steps = info.steps(fast) if num_inference_steps is None else num_inference_steps
        guidance = info.guidance_scale if guidance_scale is None else guidance_scale
        guided = guidance > 1 and not null_camera
        wanted = getattr(callback_on_step_end, "tensor_inputs", callback_on_step_end_tensor_inputs)
        self.check_inputs(steps, num_images_per_prompt, guidance + controlnet_conditioning_scale, output_type, wanted)
        if prompt is not None and prompt_embeds is not None:
            raise InputError("Give prompt or prompt_embeds, not both.")
        if layout is not None and any(part is not None for part in (bev_map, boxes, rig, scene)):
            raise InputError("A layout takes the place of bev_map, boxes, rig and scene. Give one or the other.")
        scenes = gather_scenes(prompt, bev_map, boxes, rig, scene if layout is None else Scene())

        # 2. Prepare the text and the layout.
        prompts = [info.final_prompt(each.prompt, each.location) for each in scenes]
        texts = {"prompt": self.encode_prompt(prompts) if prompt_embeds is None else prompt_embeds}
        if guided:
            negatives = [negative_prompt] if isinstance(negative_prompt, str | None) else negative_prompt
            if negative_prompt_embeds is None:
                negative_prompt_embeds = self.encode_prompt([each or "" for each in negatives])
            texts = {"negative_prompt": negative_prompt_embeds, **texts}
        if layout is None:
            layout = Layout.join([self.layout_format.layout(each, device) for each in scenes])
        count = batch_size({"the scenes": len(layout), **{name: len(text) for name, text in texts.items()}})
        count *= num_images_per_prompt
        layout = (layout.without_cameras() if null_camera else layout).repeated(count // len(layout))
        text = self._join_texts(list(texts.values()), count)

        # 3. Prepare the schedule and the noise.
        stepper = Stepper(self.scheduler, steps, device, eta=eta, generator=generator)
        noise = self.prepare_latents(count, layout.cameras.shape[1], generator, latents)
        latents = noise * self.scheduler.init_noise_sigma
        given = Given.of(given_latents, given_views, noise, stepper, info.given_timestep, renoise_given)

        # 4. Denoise.
        held = given.held if keyframes is not None and len(keyframes) == count else 0
        steering = guidance, zero_map_guidance, controlnet_conditioning_scale, guess_mode
        guide = Guidance(self.unet, self.controlnet, layout, text, *steering, keyframes, held, self._replays)
        predict = guide.predictor(len(stepper.timesteps), fast)
        self._interrupt = False
        for index, timestep in enumerate(self.progress_bar(stepper.timesteps)):
            latents = given.before_step(index, latents)
            shown = given.in_input(self.scheduler.scale_model_input(latents, timestep), timestep)
            noise_pred = given.in_prediction(index, predict(index, *shown))
            latents = stepper.step(index, noise_pred, latents)
            if callback_on_step_end is not None:
                tensors = {"latents": latents, "noise_pred": noise_pred}
                changed = callback_on_step_end(self, index, timestep, {name: tensors[name] for name in wanted})
                latents = (changed or {}).get("latents", latents)
            if self.interrupt:
                break

        # 5. Decode.
        images = self.decode(given.in_result(latents), output_type)
        self.maybe_free_model_hooks()
        final = [text for text in prompts for _ in range(count // len(prompts))] if prompt_embeds is None else None
        return MagicBEVOutput(images, final) if return_dict else (images, final)

    def edit(self, scene: Scene, edited: Scene, *, margin: float = 1.0, **options: Any) -> MagicBEVOutput:
        """The images of `scene`, with only what differs in `edited` drawn again. Other pixels stay as they are.

        Args:
            scene: one with images: from a dataset, from the simulator, or `scene.with_images(...)`.
            margin: metres of ground around a changed box to draw again, for its shadow.
            options: as for a call, such as `generator` and `num_inference_steps`.
        """
        images, size, keep = scene.images(), self.info.image_size, self.info.keep_width
        if not 0 <= margin <= 50:
            raise InputError(f"margin must be from 0 to 50 metres, got {margin}.")
        for doubt in doubts(edited, among=editing.changed_boxes(scene, edited)[1]):
            logger.warning(doubt)
        cells = editing.touched_cells(scene, edited, scene.cameras.cropped(size, keep), self.latent_size, margin)
        if not cells.any():
            return MagicBEVOutput([images], [self.info.final_prompt(edited.prompt, edited.location)])
        known: dict[str, Any] = {"given_latents": self.encode(images)[None], "given_views": ~cells[None]}
        drawn: Any = MagicBEVPipeline.__call__(self, scene=edited, **known, **options)
        views = zip(images, drawn.images[0], cells, scene.rig.crops(size, keep), strict=True)
        return MagicBEVOutput([[editing.pasted(*view) for view in views]], drawn.prompts)

    def check_inputs(self, steps: int, repeats: int, scales: float, output_type: str, tensors: Sequence[str]) -> None:
        """Refuse bad settings before any work is done."""
        most = self.scheduler.config.num_train_timesteps
        if not 1 <= steps <= most or repeats < 1:
            raise InputError(f"num_inference_steps must be 1 to {most}, and num_images_per_prompt at least 1.")
        if not np.isfinite(scales):
            raise InputError("guidance_scale and controlnet_conditioning_scale must be finite numbers.")
        if output_type not in _OUTPUT_TYPES:
            raise unknown("output_type", output_type, _OUTPUT_TYPES)
        for name in set(tensors).difference(self._callback_tensor_inputs):
            raise unknown("callback tensor", name, self._callback_tensor_inputs)

    @property
    def _replays(self) -> bool:
        """Offloaded weights move, which a graph cannot follow."""
        return self._compiled and self.unet.device.type == "cuda" and not hasattr(self.unet, "_hf_hook")

    def _join_texts(self, texts: list[Tensor], count: int) -> Tensor:
        shapes, width = [tuple(text.shape[1:]) for text in texts], self.unet.config.cross_attention_dim
        if set(shapes) != {(shapes[0][0], width)}:
            raise InputError(f"Prompt embeddings must be (B, tokens, {width}), with as many tokens each. Got {shapes}.")
        texts = [text.to(self._execution_device, self.controlnet.dtype) for text in texts]
        return torch.cat([text.repeat_interleave(count // len(text), dim=0) for text in texts])
