"""Fréchet distances between two sets of images, on Inception's features (FID) or DINOv2's. Both download weights."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image

from magicbev import hub
from magicbev.errors import InputError, require_extra

Extractor = Callable[[Sequence[Image.Image]], np.ndarray]
DINO = "facebook/dinov2-small"


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Between Gaussians fitted to two sets of features (N, C) and (M, C)."""
    sets = first.astype(float), second.astype(float)
    # Factors of the covariances, whose product's singular values sum to the trace of the root that the formula needs.
    a, b = (np.asarray(np.linalg.qr((each - each.mean(axis=0)) / np.sqrt(len(each) - 1), mode="r")) for each in sets)
    apart = np.square(sets[0].mean(axis=0) - sets[1].mean(axis=0)).sum()
    return max(0.0, float(apart + np.square(a).sum() + np.square(b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")))


def inception(device: torch.device) -> Extractor:
    """torch-fidelity's Inception, with its own resizing, as published FIDs use."""
    require_extra("fid", "FID")
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    try:
        model = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"]).to(device)
    except OSError as error:
        raise InputError(
            f"FID's Inception weights could not be downloaded. Check your connection. ({error})"
        ) from error

    @torch.no_grad()
    def extract(images: Sequence[Image.Image]) -> np.ndarray:
        tensors = (torch.tensor(np.array(image)).permute(2, 0, 1)[None].to(device) for image in images)
        return torch.cat([model(tensor)[0] for tensor in tensors]).cpu().numpy()

    return extract


def dino(device: torch.device) -> Extractor:
    """DINOv2's class token, of the whole image squeezed to 224x224."""
    from transformers import Dinov2Model

    model = Dinov2Model.from_pretrained(hub.locate(DINO, ["config.json", "*.safetensors"])).to(device)

    @torch.no_grad()
    def extract(images: Sequence[Image.Image]) -> np.ndarray:
        pixels = np.stack([np.array(image.resize((224, 224), Image.Resampling.BICUBIC)) for image in images]) / 255
        normalised = torch.tensor((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225), dtype=torch.float32)
        return model(normalised.permute(0, 3, 1, 2).to(device)).pooler_output.cpu().numpy()

    return extract
