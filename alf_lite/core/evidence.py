"""What the values of a tensor say about where they came from. ``instances`` builds its rules on these."""

import math
from typing import Any

import torch
from torch import Tensor

from alf_lite.core.values import leaves_in

# How often the one rule that rests on chance refuses a tensor that did come from its reset.
_FALSE_ALARMS = 1e-9


def unlike(given: Tensor, *references: Tensor) -> str | None:
    """Why ``given`` cannot have come from the same random process as the ``references``, or None."""
    sample, reference = _sample(given), torch.cat([_sample(tensor) for tensor in references])
    if (sample == sample[0]).all():
        is_round = sample[0] == 0 or (sample[0] % 0.25 and sample[0] == sample[0].round(decimals=2))
        if len(sample) > 3 or (is_round and given.element_size() >= 4):
            return "it is constant"
    # The Kolmogorov-Smirnov test, on the values and on their sizes.
    limit = math.sqrt(math.log(4 / _FALSE_ALARMS) / 2 * (1 / len(sample) + 1 / len(reference)))
    for a, b in ((sample, reference), (sample.abs(), reference.abs())) if limit < 1 else ():
        points = torch.cat([a, b]).bfloat16()  # so that having been in half precision does not matter
        left, right = (torch.searchsorted(v.bfloat16().sort().values, points, right=True) / len(v) for v in (a, b))
        if (left - right).abs().max() > limit:
            return "its values are distributed differently"
    return None


def holds(given: Tensor, value: Tensor) -> bool:
    """Whether ``given`` holds ``value``, perhaps after a time in another precision."""
    dtypes = (given.dtype, torch.float32, torch.float16, torch.bfloat16) if given.is_floating_point() else ()
    forms = [value, *(value.to(dtype) for dtype in dtypes)]
    return given.shape == value.shape and any(torch.equal(given, form.to(given)) for form in forms)


def is_constant(tensor: Tensor) -> bool:
    """Whether a tensor repeats one value, or is one number that somebody chose, such as 0.995 or log(0.1)."""
    if tensor.numel() != 1 or not is_inexact(tensor):
        return bool((tensor == tensor.flatten()[:1]).all())
    value = abs(tensor.item())
    forms = [math.exp(value), math.exp(-value), value**-2] if 0 < value < 20 else []
    return _is_short(value, 3) or any(_is_short(form, 2, 4 * (1 + value)) for form in forms)


def is_orderly(tensor: Tensor) -> bool:
    """Whether a tensor is no noise: a constant, a window, a range, a mask, or a few numbers that were typed in."""
    values = as_real(tensor).to("cpu", torch.float64)
    if values.numel() < 8:
        return is_constant(tensor) or (values.numel() > 1 and all(_is_short(v, 4) for v in values.flatten().tolist()))
    if values.ndim > 1 and min(values.shape[-2:]) > 2 and torch.equal(values[..., 1:, 1:], values[..., :-1, :-1]):
        return True  # each diagonal is constant
    for line in (values.flatten(), values.transpose(0, -1).flatten()):
        directions = line.diff().sign()
        if 4 * directions[directions != 0].diff().count_nonzero() <= len(line):  # noise turns at two steps in three
            return True
    return False


def arrays_in(value: object) -> list[Tensor]:
    """The NumPy arrays and constant tensors in an attribute that is one, or is a nest of them."""
    leaves: list[Any] = leaves_in(value) if isinstance(value, (list, tuple, dict)) else [value]
    arrays = [
        torch.tensor(v.tolist()) for v in leaves if getattr(getattr(v, "dtype", None), "kind", None) in ("f", "i")
    ]
    return [v for v in (*leaves, *arrays) if type(v) is Tensor and v.ndim and not v.requires_grad]


def as_real(tensor: Tensor) -> Tensor:
    """The values of a tensor, with each complex number as two real ones."""
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def is_inexact(tensor: Tensor) -> bool:
    """Whether a tensor holds floating-point or complex numbers."""
    return tensor.is_floating_point() or tensor.is_complex()


def _sample(tensor: Tensor) -> Tensor:
    return as_real(tensor).flatten()[:: 1 + tensor.numel() // 8192].to("cpu", torch.float32)


def _is_short(value: float, digits: int, roundings: float = 1) -> bool:
    """Whether a number has few decimal digits, allowing for some roundings to float32."""
    return math.isclose(value, float(f"{value:.{digits}g}"), rel_tol=roundings * 2**-24)
