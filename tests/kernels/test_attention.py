"""Attention inside foreign code runs batched, and equals torch's on each member."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from alf_lite import Shared
from alf_lite.kernels.attention import attention
from alf_lite.testing import assert_parallel_equivalent

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.parametrize("dtype", [torch.float32, torch.float64])]

CAUSAL = torch.ones(4, 4, dtype=torch.bool).triu(1)
PADDING = torch.arange(4) > torch.tensor([[3], [1], [2]])


class Attend(nn.Module):
    def __init__(self, causal=False, per_head=False, cross=False, bias=True, **options):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, bias=bias, batch_first=True)
        self.causal = causal
        self.per_head, self.cross, self.options = per_head, cross, {"need_weights": False} | options

    def forward(self, x, padding=None):
        mask = (x @ x.mT).detach().repeat_interleave(2, 0) if self.per_head else CAUSAL if self.causal else None
        other = x.flip(1) if self.cross else x
        return self.attention(x, other, other, padding, attn_mask=mask, **self.options)


@pytest.mark.parametrize(
    "options, padding",
    [
        ({}, None),
        ({"cross": True}, PADDING),
        ({"cross": True, "bias": False}, None),
        ({"causal": True}, PADDING),
        ({"causal": True, "is_causal": True}, None),
        ({"per_head": True}, None),
        ({"need_weights": True}, PADDING),
    ],
)
def test_multi_head_attention(options, padding, dtype):
    assert_parallel_equivalent(Attend(**options).to(dtype), torch.randn(3, 4, 6, dtype=dtype), args=(padding,))


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": Shared(~CAUSAL)}, {"scale": 0.1}])
@pytest.mark.parametrize("shape", [(3, 4, 6), (3, 2, 4, 6)])
def test_scaled_dot_product_attention(options, shape, dtype):
    def attend(x, **options):
        return F.scaled_dot_product_attention(x, x.flip(-1), x.sin(), **options)

    assert_parallel_equivalent(attend, torch.randn(shape, dtype=dtype), kwargs=options)


def test_many_queries(dtype):
    assert_parallel_equivalent(Attend().to(dtype), torch.randn(3, 17, 6, dtype=dtype))


class Aliasing(nn.Module):
    """Its result depends on how attention's output lies in memory."""

    def __init__(self, batch_first):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, batch_first=batch_first)

    def forward(self, x):
        x = x if self.attention.batch_first else x.transpose(0, 1)
        y = self.attention(x, x, x, need_weights=False)[0]
        z = y.contiguous() if self.attention.batch_first else y.view(-1, 6).view_as(y)
        z += x
        return z * y if self.attention.batch_first else (z * y).transpose(0, 1)


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_result_lies_in_memory_as_torchs_does(batch_first, dtype):
    assert_parallel_equivalent(Aliasing(batch_first).to(dtype), torch.randn(3, 4, 6, dtype=dtype))


@pytest.mark.parametrize("masked", [False, True])
def test_no_call_exceeds_the_batch_that_cuda_can_launch(masked, dtype, monkeypatch):
    query, key, value = torch.randn(3, 33_000, 2, 1, 2, 2, dtype=dtype)
    mask, stock, sizes = torch.randn(1, 2, 1, 2, 2, dtype=dtype) if masked else None, F.scaled_dot_product_attention, []
    wanted = stock(query, key, value, mask, scale=0.5)
    monkeypatch.setattr(F, stock.__name__, lambda *args, **kwargs: sizes.append(len(args[0])) or stock(*args, **kwargs))
    torch.testing.assert_close(attention(query, key, value, mask, scale=0.5), wanted)
    assert sizes == [65_535, 465]
