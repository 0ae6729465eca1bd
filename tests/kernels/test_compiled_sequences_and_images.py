"""The compiled recurrence, convolution, attention and norms: right on any shape, strides and thread count."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import alf_lite
from alf_lite import layers, networks
from alf_lite.errors import InputError
from alf_lite.kernels.cpu import loading
from tests.kernels.random_cases import (
    check_attention,
    check_batch_norm,
    check_convolution,
    check_layer_norm,
    check_recurrence,
    launches,
)

pytestmark = pytest.mark.skipif(loading.obstacle("product") is not None, reason="the kernels cannot run here")
each_check = pytest.mark.parametrize(
    "check", [check_recurrence, check_convolution, check_attention, check_layer_norm, check_batch_norm]
)
# A plain module, and the shape of an input that its members share.
EXAMPLES = {
    "lstm": lambda: (networks.LSTMCell(4, 8), (6, 40, 4)),
    "gru": lambda: (networks.GRUCell(4, 8), (6, 40, 4)),
    "conv": lambda: (
        networks.Sequential(layers.Conv2D(2, 4, 3), input_tensor_spec=alf_lite.TensorSpec((2, 6, 6))),
        (2, 20, 2, 6, 6),
    ),
}


@each_check
@pytest.mark.parametrize("seed", range(40))
def test_random_cases(check, seed):
    check(seed)


@each_check
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("seed", range(100, 105))
def test_one_extreme_input_spreads_as_in_torch(check, value, seed):
    check(seed, lambda x: x.__setitem__(tuple(size // 2 for size in x.shape), value))


@pytest.mark.parametrize("check", [check_recurrence, check_convolution])
@pytest.mark.parametrize("seed", range(100, 105))
def test_one_huge_input(check, seed):
    check(seed, lambda x: x.__setitem__((0,) * x.ndim, 1e30))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("scale, steps", [(1.0, 200), (1e-20, 3)])
def test_long_sequences_and_tiny_inputs_keep_float32_accuracy(kind, scale, steps):
    members, x = [kind(4, 8, bias=False) for _ in range(3)], scale * torch.randn(steps, 2, 3, 4)
    with torch.no_grad():
        got = alf_lite.stack(members)(x)[0]
        wanted = torch.stack([member.double()(x[:, :, i].double())[0] for i, member in enumerate(members)], 2)
    assert_close(got.double(), wanted, rtol=0, atol=1e-6 * scale)


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.parametrize("n", [1, 5])
def test_every_thread_has_work(name, n):
    plain, shape = EXAMPLES[name]()
    ensemble = plain.make_parallel(n)
    with launches(16) as seen:
        ensemble.unroll(torch.randn(shape))[0].sum().backward()
    assert [call[1:] for call in seen] == [
        ("forward", 16),
        ("backward", 16),
        ("gather", 16),
    ]


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_weight_that_changes_between_the_passes_is_refused(name):
    plain, shape = EXAMPLES[name]()
    for position in range(len(list(plain.parameters()))):
        for spoil in (lambda w: setattr(w, "data", w[:, :1].clone()), lambda w: w.untyped_storage().resize_(4)):
            ensemble = plain.make_parallel(3)
            loss = ensemble.unroll(torch.randn(shape))[0].sum()
            spoil(list(ensemble.parameters())[position])
            with pytest.raises(InputError):
                loss.backward()


@pytest.mark.parametrize("order", [1, 2])
def test_batch_renormalisation_follows_its_portable_form(order):
    ensemble, x, found = layers.BatchRenorm(20, warmup_steps=1).make_parallel(3), torch.randn(2, 9, 3, 20) * 2 + 1, []
    for net, inputs in ((copy.deepcopy(ensemble).double(), x.double()), (ensemble, x)):
        with launches(2) as seen:
            loss = sum(net(part).sin().sum() for part in inputs.requires_grad_())
            if order == 2:
                loss = torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()
            found.append([*torch.autograd.grad(loss, [inputs, *net.parameters()]), *net.buffers()])
    assert ("batch_norm_kernels", "forward") in {call[:2] for call in seen}
    assert_close(*found, rtol=1e-4, atol=1e-4, check_dtype=False)
