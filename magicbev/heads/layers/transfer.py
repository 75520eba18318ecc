"""Numbers from the host to a network's device."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def sent(values: ArrayLike | Tensor, to: Tensor | torch.device) -> Tensor:
    """On a device, or on a tensor's and in its type. `new_tensor` and a plain `to` wait for all the GPU's work."""
    return torch.tensor(np.asarray(values)).to(to, non_blocking=True)
