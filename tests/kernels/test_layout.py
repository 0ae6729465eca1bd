"""Changes of layout keep values and gradients."""

import itertools

import pytest
import torch

from alf_lite.kernels import layout


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 3, 17, 9, 5), (1, 1, 17, 9, 5), (2, 3, 1, 9, 5), (2, 3, 17, 1, 1)])
def test_every_order_in_memory(shape, dtype, tuned):
    for order in itertools.permutations(range(5)):
        x = torch.empty_permuted(shape, order, dtype=dtype).normal_().requires_grad_()
        weights = torch.randn_like(x)
        results = [function(x) for function in (layout.contiguous, layout.channels_last, layout.channels_first)]
        for y in results:
            assert torch.equal(y, x)
            assert torch.equal(torch.autograd.grad(y, x, weights)[0], weights)
        assert results[0].is_contiguous()
        assert results[1].movedim(1, -1).is_contiguous()
