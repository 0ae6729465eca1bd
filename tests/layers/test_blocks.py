"""The convolutional, residual and transformer blocks, against the computation written out."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from alf_lite import InputError, Shared, member
from alf_lite import layers as L
from alf_lite.testing import assert_parallel_equivalent


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module


@pytest.mark.parametrize(
    ("options", "wanted"),
    [({}, [1, 12, 23, 34]), ({"dilation": 2}, [1, 2, 13, 24]), ({"hide_current": True}, [0, 1, 12, 23])],
)
def test_causal_convolution(options, wanted):
    layer = L.CausalConv1D(1, 1, 2, kernel_initializer=lambda w: w.copy_(torch.tensor([10.0, 1])), **options)
    assert layer(torch.arange(1.0, 5).view(1, 1, 4)).flatten().tolist() == wanted


def normed(conv, norm, x, stride, padding):
    return F.batch_norm(F.conv2d(x, conv.weight, None, stride, padding), None, None, norm.weight, norm.bias, True)


def test_residue_block():
    block, x = randomised(L.ResidueBlock(2, 3, 3, 2)), torch.randn(5, 2, 6, 5)
    a, norm_a, _, b, norm_b = block.core
    core = normed(b, norm_b, normed(a, norm_a, x, 2, 1).relu(), 1, 1)
    assert_close(block(x), (core + normed(*block.shortcut, x, 2, 0)).relu())
    assert_parallel_equivalent(L.ResidueBlock(2, 2, (1, 3), 1, activation=nn.PReLU()), x)


@pytest.mark.parametrize(("v1_5", "strides"), [(True, (1, 2)), (False, (2, 1))])
def test_bottleneck_block(v1_5, strides):
    block, x = randomised(L.BottleneckBlock(2, 3, (3, 4, 5), 2, v1_5=v1_5)), torch.randn(5, 2, 6, 6)
    a, norm_a, _, b, norm_b, _, c, norm_c = block.core
    h = normed(b, norm_b, normed(a, norm_a, x, strides[0], 0).relu(), strides[1], 1).relu()
    assert_close(block(x), (normed(c, norm_c, h, 1, 0) + normed(*block.shortcut, x, 2, 0)).relu())


def test_a_transposed_block_restores_the_size():
    block, x = randomised(L.ResidueBlock(2, 2, 3, 2, True, with_batch_normalization=False)), torch.randn(5, 2, 3, 4)
    (a, _, b), (shortcut,) = block.core, block.shortcut
    core = F.conv_transpose2d(F.conv_transpose2d(x, a.weight, a.bias, 2, 1, 1).relu(), b.weight, b.bias, 1, 1)
    assert_close(block(x), (core + F.conv_transpose2d(x, shortcut.weight, shortcut.bias, 2, 0, 1)).relu())
    assert block(x).shape == (5, 2, 6, 8)


def attend(block, kind, memory, query, hidden):
    """One row, one query and one head at a time."""
    keys, rows = block.norm1(memory), []
    for i, own in enumerate(query):
        results = []
        for h in range(2):
            q, k, v = (fc.weight.chunk(2)[h] for fc in (block.q_proj, block.k_proj, block.v_proj))
            q = q @ block.norm1(own)
            scores, values = keys @ k.T @ (q + block.qk_bias[h]), keys @ v.T
            if kind != "none":
                positions = block.positional_encoding[[j if kind == "abs" else 5 + i - j for j in range(len(keys))]]
                scores, values = scores + positions @ (q + block.qp_bias[h]), torch.cat([values, positions], 1)
            results.append((scores / math.sqrt(3)).masked_fill(hidden[i], -math.inf).softmax(0) @ values)
        y = own + block.o_proj.weight @ torch.cat(results)
        first, second = block.mlp
        rows.append(y + second.weight @ (first.weight @ block.norm2(y) + first.bias).relu() + second.bias)
    return torch.stack(rows)


@pytest.mark.parametrize("kind", ["abs", "rel", "none"])
def test_transformer_block(kind):
    blocks = randomised(L.TransformerBlock(4, 2, 6, d_k=3, positional_encoding=kind).double().make_parallel(2))
    memory, query = torch.randn(2, 2, 5, 4).double(), torch.randn(2, 2, 3, 4).double()
    mask, causal = torch.rand(2, 2, 3, 5) < 0.4, torch.ones(5, 5, dtype=torch.bool).triu(1)
    mask[..., 0] = False
    got = (
        blocks(memory, query, mask),
        blocks(memory, query[:, :, 0], mask[:, :, 0]),
        blocks(memory, mask=Shared(causal)),
    )
    for b, i in itertools.product(range(2), range(2)):
        block, own = member(blocks, i), memory[b, i]
        wanted = attend(block, kind, own, query[b, i], mask[b, i])
        assert_close([y[b, i] for y in got], [wanted, wanted[0], attend(block, kind, own, own, causal)])
        assert_close(block(memory[:, i], query[:, i], mask[:, i])[b], wanted)


@pytest.mark.parametrize(
    ("build", "phrase"),
    [
        (lambda: L.CausalConv1D(1, 1, 2, dilation=0), "dilation must be"),
        (lambda: L.CausalConv1D(1, 1, 2, hide_current="no"), "hide_current must be"),
        (lambda: L.ResidueBlock(2, 2, 4, 1), "kernel_size must be odd"),
        (lambda: L.ResidueBlock(2, 2, 3, 0), "stride must be"),
        (lambda: L.ResidueBlock(2, 2, 3, 1, bn_ctor=nn.BatchNorm2d(2)), "bn_ctor must be a class"),
        (lambda: L.BottleneckBlock(2, 3, 8, 1), "filters must be three sizes"),
        (lambda: L.TransformerBlock(4, 8, 5), "num_heads must be an integer from 1 to 4"),
        (lambda: L.TransformerBlock(4, 2, 5, dropout=True), "dropout must be a number"),
        (lambda: L.TransformerBlock(4, 2, 5, positional_encoding="sin"), "positional_encoding must be"),
    ],
)
def test_a_bad_argument_is_named(build, phrase):
    with pytest.raises((TypeError, ValueError), match=phrase):
        build()


@pytest.mark.parametrize(
    ("layer", "args", "phrase"),
    [
        (L.TransformerBlock(4, 2, 5), [torch.ones(2, 3, 6, 4)], "no longer than memory_size = 5"),
        (L.TransformerBlock(4, 2, 5), [torch.ones(2, 3, 4)], r"\[B, 3, length, 4\]"),
        (L.TransformerBlock(4, 2, 5), [torch.ones(2, 3, 5, 4), torch.ones(1, 3, 4)], r"and \[1, 3, 1, 4\]"),
        (L.TransformerBlock(4, 2, 5), [torch.ones(2, 3, 5, 4), None, torch.ones(2, 3, 5)], "mask to be booleans"),
        (L.TransformerBlock(4, 2, 5), [torch.ones(3, 3, 3, 4), None, torch.eye(3).bool()], "mask to be booleans"),
        (L.CausalConv1D(2, 2, 2), [torch.ones(5, 3, 4, 6)], r"got \[5, 3, 4, 6\]"),
    ],
)
def test_a_bad_call_is_refused(layer, args, phrase):
    with pytest.raises(InputError, match=phrase):
        layer.make_parallel(3)(*args)
