"""``assert_parallel_equivalent`` catches modules that break a law, and passes those that do not."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from alf_lite import Shared, TensorSpec, layers, member, networks, stack
from alf_lite.testing import assert_parallel_equivalent, laws
from alf_lite.testing.calls import observe


class Gain(layers.Layer):
    """A correct layer that handles the member axis itself. Each subclass has one fault."""

    batched = True

    def __init_subclass__(cls):
        cls.batched = True

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.empty(6))
        self.register_buffer("mean", torch.zeros(6))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.gain)

    def forward(self, x):
        return x * self.gain


class WrongAxis(Gain):
    def forward(self, x):
        return (x * self.gain).softmax(1)


class OnlyInEvalMode(Gain):
    def forward(self, x):
        return x * self.gain if self.training else x * self.gain - x.mean()


class PooledBuffer(Gain):
    def forward(self, x):
        self.mean.copy_(x.detach().flatten(0, -2).mean(0))
        return x * self.gain


class WrongGradient(Gain):
    def forward(self, x):
        return (x.detach() if self.ensemble_shape else x) * self.gain


class SlightlyWrongGradient(Gain):
    def forward(self, x):
        y = x * self.gain
        return y + (y - y.detach()) * (0.002 if self.ensemble_shape else 0)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 2 * x  # not saved as an input, so it has no gradient of its own
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


class WrongSecondOrder(Gain):
    def forward(self, x):
        return Square.apply(x * self.gain) if self.ensemble_shape else (x * self.gain).square()


class WritesIntoInput(Gain):
    def forward(self, x):
        x.data.mul_(2)
        return x * self.gain


class OneMask(Gain):
    def forward(self, x):
        return x * self.gain * F.dropout(torch.ones(6), 0.5, self.training)


class ExtraKey(Gain):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.ensemble_shape:
            destination[prefix + "template"] = self.gain[0]


class Unseeded(Gain):
    counter = itertools.count()

    def reset_parameters(self):
        nn.init.normal_(self.gain, generator=torch.Generator().manual_seed(next(self.counter)))


class Masked(Gain):
    """Picks each member's result by multiplying the others' with zero."""

    def forward(self, x):
        y = x * self.gain
        return torch.eye(*self.ensemble_shape) @ y if self.ensemble_shape else y


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (WrongAxis, "law 1.*train mode.*outputs of member 0"),
        (OnlyInEvalMode, "law 1.*eval mode.*outputs"),
        (PooledBuffer, "law 1.*buffers"),
        (WrongGradient, "law 1.*the gradients"),
        (SlightlyWrongGradient, "law 1.*the gradients"),
        (WrongSecondOrder, "law 1.*second-order gradients"),
        (WritesIntoInput, "law 1.*input before and after"),
        (OneMask, "law 1.*same random numbers"),
        (ExtraKey, "law 2.*template"),
        (Unseeded, "law 4.*one seed"),
        (Masked, "law 5.*NaN"),
    ],
)
def test_a_wrong_layer_is_caught(layer, message):
    with pytest.raises(AssertionError, match=message):
        assert_parallel_equivalent(layer(), torch.randn(5, 6))


def test_members_that_start_alike_are_caught(monkeypatch):
    monkeypatch.setattr(laws, "make_parallel", lambda module, n, init: stack([Gain()] * n))
    with pytest.raises(AssertionError, match=r"law 4.*same random gain"):
        assert_parallel_equivalent(Gain(), torch.randn(5, 6))


def test_a_member_that_is_not_what_was_stacked_is_caught(monkeypatch):
    monkeypatch.setattr(laws, "member", lambda ensemble, i: member(ensemble, 0))
    with pytest.raises(AssertionError, match="law 3"):
        assert_parallel_equivalent(Gain(), torch.randn(5, 6))


def test_a_fault_that_shows_only_in_the_state_is_caught():
    class Leak(networks.Network):
        batched = True

        def forward(self, x, state=()):
            return x + state, x.roll(1, 1)

    with pytest.raises(AssertionError, match="law 1"):
        assert_parallel_equivalent(Leak(TensorSpec((4,)), TensorSpec((4,))))


def test_the_module_and_the_generator_are_left_as_they_were():
    module, x = nn.Sequential(Gain(), nn.BatchNorm1d(6), nn.Dropout()), torch.randn(5, 6)
    before, state = {key: value.clone() for key, value in module.state_dict().items()}, torch.get_rng_state()
    assert_parallel_equivalent(module, x)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in module.parameters())


def test_rounding_in_ill_conditioned_gradients_is_no_fault():
    net = layers.Sequential(layers.FC(4, 4, torch.relu), layers.FC(4, 2, use_ln=True))
    for _ in range(10):
        assert_parallel_equivalent(net, torch.randn(30, 4))


def test_a_scalar_result():
    assert_parallel_equivalent(torch.sum, torch.randn(5, 4))
    assert_parallel_equivalent(layers.Lambda(torch.sum).make_parallel(2), torch.randn(5, 2, 4))


def test_a_large_relu_network_passes():
    convs = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    assert_parallel_equivalent(networks.EncodingNetwork(TensorSpec((4, 84, 84)), conv_layer_params=convs), n=2)


def test_several_arguments_keywords_and_init():
    def scaled(x, y, *, mask, scale):
        return (x * y).masked_fill(mask, 0) * scale

    x, options = torch.randn(5, 4), {"mask": Shared(torch.arange(4) < 2), "scale": 2}
    assert_parallel_equivalent(scaled, (x, x + 1), kwargs=options)
    assert_parallel_equivalent(torch.maximum, x, args=(-x,))
    assert_parallel_equivalent(nn.Linear(4, 4), init=lambda linear: nn.init.orthogonal_(linear.weight))


def test_a_module_without_a_spec_needs_an_example():
    with pytest.raises(ValueError, match=r"Conv2D has no input spec; pass example_input"):
        assert_parallel_equivalent(layers.Conv2D(1, 1, 1))


def test_recurrent_layers_are_never_differentiated_in_eval_mode(monkeypatch):
    """cuDNN cannot do that."""
    modes, gru = [], torch.gru
    monkeypatch.setattr(torch._VF, "gru", lambda *args: modes.append(args[6]) or gru(*args), raising=False)
    module = nn.GRU(3, 2, 2, dropout=0.5).eval()
    observe(module, ((torch.randn(4, 2, 3),), {}), "forward")
    assert modes == [True] and module.dropout == 0
