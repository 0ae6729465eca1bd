"""Look-up tables."""

import torch
import torch.nn.functional as F
from torch import Tensor

from alf_lite.kernels.shapes import check_stacked


def embedding(index: Tensor, weight: Tensor, padding_idx: int | None, scale_grad_by_freq: bool) -> Tensor:
    """``F.embedding`` for each member."""
    check_stacked("weight", weight, index.shape[1], 2)
    n, size, _ = weight.shape
    index = index.transpose(0, 1)
    starts = torch.arange(0, n * size, size, device=index.device).view(n, *[1] * (index.ndim - 1))
    # An index outside its own table goes outside all of them, so torch raises it with no host synchronisation.
    rows = torch.where((index >= 0) & (index < size), index + starts, n * size)
    y = F.embedding(rows, weight.flatten(0, 1), scale_grad_by_freq=scale_grad_by_freq)
    if padding_idx is not None:
        y = torch.where((index == padding_idx % size).unsqueeze(-1), y.detach(), y)
    return y.transpose(0, 1)
