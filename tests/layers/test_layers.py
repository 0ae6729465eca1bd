"""The layers against torch and hand-worked values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import alf_lite
from alf_lite import layers as L
from alf_lite import make_parallel, make_parallel_input, member, stack
from tests.catalogue.foreign import DoubledFC

CUBE = torch.arange(48.0).view(2, 2, 3, 4)
A, B = torch.tensor([[1.0, -2.0]]), torch.tensor([[3.0, 4.0]])


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


@pytest.mark.parametrize("shape", [(6, 4), (6, 2, 3, 4)])
def test_fc_is_linear_then_layer_norm_then_batch_norm_then_activation(shape):
    fc, x = randomised(L.FC(4, 5, torch.tanh, use_bn=True, use_ln=True)), torch.randn(shape)
    y = F.layer_norm(x @ fc.weight.T, (5,), fc.ln.weight, fc.ln.bias)
    y = F.batch_norm(y.view(-1, 5), None, None, fc.bn.weight, fc.bn.bias, training=True).view(y.shape)
    assert fc.bias is None
    assert_close(fc(x), y.tanh())


def test_fc_defaults():
    fc, x = L.FC(4, 5), torch.randn(6, 4)
    assert (list(fc.state_dict()), fc.weight.shape, fc.bias.any()) == (["weight", "bias"], (5, 4), False)
    assert_close(randomised(fc)(x), x @ fc.weight.T + fc.bias)
    assert L.FC(4, 5, use_bias=False).bias is None


def test_dropout_comes_before_the_norm():
    y = L.FC(4, 64, use_ln=True, dropout=0.5)(torch.randn(6, 4))
    assert y.ne(0).all()
    assert_close(y.std(1, correction=0), torch.ones(6), rtol=1e-2, atol=0)


@pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")
@pytest.mark.parametrize(
    "change",
    [nn.utils.spectral_norm, parametrizations.weight_norm, lambda fc: prune.random_unstructured(fc, "bias", 0.5)],
)
def test_fc_with_a_computed_weight(change):
    fc, x = change(randomised(L.FC(4, 6, torch.tanh))).eval(), torch.randn(5, 4)
    y = fc(x)
    assert_close(y, F.linear(x, fc.weight, fc.bias).tanh())
    assert_close(stack([fc, fc])(make_parallel_input(x, 2))[:, 1], y)


def test_conv2d():
    conv, x = randomised(L.Conv2D(2, 3, (3, 2), strides=[2, 1], padding=1)), torch.randn(4, 2, 6, 5)
    assert_close(conv(x), F.conv2d(x, conv.weight, conv.bias, (2, 1), 1).relu())


def test_conv_transpose2d():
    conv, x = randomised(L.ConvTranspose2D(2, 3, 3, torch.tanh, 2, 1, (1, 0))), torch.randn(4, 2, 3, 3)
    assert_close(conv(x), F.conv_transpose2d(x, conv.weight, conv.bias, 2, 1, (1, 0)).tanh())


@pytest.mark.parametrize(("cls", "function"), [(L.Conv2D, F.conv2d), (L.ConvTranspose2D, F.conv_transpose2d)])
def test_norms_of_convolutions(cls, function):
    conv, x = randomised(cls(2, 3, 2, use_bn=True, use_ln=True)), torch.randn(4, 2, 3, 3)
    y = function(x, conv.weight)
    y = F.layer_norm(y, y.shape[1:]) * conv.ln.weight[:, None, None] + conv.ln.bias[:, None, None]
    assert_close(conv(x), F.batch_norm(y, None, None, conv.bn.weight, conv.bn.bias, training=True).relu())
    options = [{}, {"use_bn": True}, {"use_bn": True, "use_bias": True}, {"use_bias": False}]
    assert [cls(2, 3, 2, **option).bias is not None for option in options] == [True, False, True, False]


@pytest.mark.parametrize(
    ("layer", "x", "wanted"),
    [
        (L.Identity(), {"a": A}, {"a": A}),
        (L.Cast(), A.long(), A),
        (L.Cast("int32"), (A, B), (A.int(), B.int())),
        (L.Transpose(), CUBE, CUBE.transpose(1, 2)),
        (L.Transpose(-1, 0), CUBE, CUBE.transpose(3, 1)),
        (L.Permute(2, 0, 1), CUBE, CUBE.permute(0, 3, 1, 2)),
        (L.Permute([-2, 0, -1]), CUBE, CUBE.permute(0, 2, 1, 3)),
        (L.Reshape(-1), CUBE, CUBE.view(2, 24)),
        (L.Reshape(-1), CUBE[:0], torch.empty(0, 24)),
        (L.Reshape((4, -1)), CUBE, CUBE.view(2, 4, 6)),
        (L.Reshape(1), torch.ones(2), torch.ones(2, 1)),
        (L.Reshape(()), torch.ones(2, 1), torch.ones(2)),
        (L.Sum(0), CUBE, CUBE.sum(1)),
        (L.Sum(-2), CUBE, CUBE.sum(2)),
        (L.OneHot(3), torch.tensor([2, 0], dtype=torch.uint8), torch.tensor([[0.0, 0, 1], [1, 0, 0]])),
        (L.AddN(), [A, B, B], A + 2 * B),
        (L.Scale(0.5), (A, B), (A / 2, B / 2)),
        (L.ScaleGradient(0.5), A / 0, A / 0),
        (L.GetFields(["b", {"c": "a.1"}]), {"a": (A, B), "b": A}, [A, {"c": B}]),
        (L.GetFields(first="0"), (A, B), {"first": A}),
        (L.Lambda(lambda pair: pair[0] - pair[1]), (A, B), A - B),
        (L.Replicate(3), A, torch.stack([A] * 3, 1)),
        (L.NestConcat(), {"b": A, "a": B}, torch.tensor([[3.0, 4, 1, -2]])),
        (L.NestConcat(dim=0), (CUBE, -CUBE), torch.cat([CUBE, -CUBE], 1)),
        (L.NestConcat({"c": 1, "a": (0, 1)}), {"a": (CUBE, A), "c": B}, torch.tensor([[1.0, -2, 3, 4]])),
        (L.NestSum(), {"a": A, "b": B}, torch.tensor([[4.0, 2]])),
        (L.NestSum(True, torch.relu_), (A, A, A, B), torch.tensor([[1.5, 0]])),
        (L.NestMultiply(), (A, B), torch.tensor([[3.0, -8]])),
        (L.NestMultiply(torch.relu_), (A,), torch.tensor([[1.0, 0]])),
        (L.NestOuterProduct(), {"b": B, "a": A.view(1, 2, 1)}, torch.tensor([[3.0, 4, -6, -8]])),
        (L.NestOuterProduct(torch.abs, padding=True), (A, B), torch.tensor([[3.0, 4, 1, 6, 8, 2, 3, 4, 1]])),
        (L.Sequential(L.Scale(2), a=torch.abs, b=(("a", "input"), L.AddN())), A, torch.tensor([[3.0, 2]])),
        (L.Sequential(a=("input.1", torch.neg), b=L.Scale(2), output=["b", "input.0"]), (A, B), [-2 * B, A]),
        (L.Branch(torch.relu_, torch.neg), A, (A.relu(), -A)),
        (L.Branch(z=torch.abs, a=L.Identity()), A, {"z": A.abs(), "a": A}),
        (L.Branch([torch.neg, {"a": torch.abs}]), A, [-A, {"a": A.abs()}]),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_values(layer, x, wanted):
    assert_close(layer(x), wanted)
    assert_close(layer.make_parallel(2)(make_parallel_input(x, 2)), make_parallel_input(wanted, 2))
    assert A.tolist() == [[1, -2]]


def test_scale_gradient_and_detach():
    x = torch.randn(3, 2, requires_grad=True)
    y = L.ScaleGradient(-0.25)(x)
    assert torch.equal(y, x)
    assert_close(torch.autograd.grad(y.square().sum(), x)[0], -0.5 * x)
    assert not L.Detach()({"x": x})["x"].requires_grad


def test_names_from_alf():
    assert L.make_parallel_net is make_parallel
    assert (L.make_parallel_input, L.make_parallel_spec) == (make_parallel_input, alf_lite.make_parallel_spec)
    assert alf_lite.nn is alf_lite.networks


def test_a_shared_trunk_with_heads():
    trunk, heads, x = L.FC(4, 5, torch.tanh), L.FC(5, 2).make_parallel(3), torch.randn(6, 4)
    y = L.Sequential(trunk, L.Replicate(3), heads)(x)
    wanted = torch.stack([member(heads, i)(trunk(x)) for i in range(3)], 1)
    assert_close(y, wanted)
    assert_close(*(torch.autograd.grad(value.square().sum(), trunk.weight) for value in (y, wanted)))


def test_layer_norm_keeps_members_apart():
    ensemble = L.FC(2, 2, use_ln=True, kernel_initializer=nn.init.eye_).make_parallel(2)
    assert_close(ensemble(torch.tensor([[[1.0, 3], [10, 30]]])), torch.tensor([[[-1.0, 1], [-1, 1]]]))


def test_batch_norm_keeps_members_apart():
    ensemble = L.FC(1, 1, use_bn=True, kernel_initializer=nn.init.ones_).make_parallel(2)
    ensemble(torch.tensor([[[0.0], [10]], [[2], [14]]]))
    assert ensemble.bn.running_mean.flatten().tolist() == pytest.approx([0.1, 1.2])
    assert ensemble.bn.running_var.flatten().tolist() == pytest.approx([1.1, 1.7])


@pytest.mark.parametrize("rows", [200, 5000])
def test_dropout_masks_differ_on_a_shared_input(rows):
    fc = L.FC(4, 4, kernel_initializer=nn.init.eye_, dropout=0.5)
    for module in (fc, L.Sequential(L.Scale(1), nn.Dropout(0.5)), L.Lambda(F.dropout)):
        y = make_parallel(module, 2)(make_parallel_input(torch.ones(rows, 4), 2))
        assert float(y[:, 0].eq(y[:, 1]).float().mean()) == pytest.approx(0.5, abs=0.06)


def test_activations_and_steps_that_name_an_axis_see_one_member():
    x = torch.randn(3, 3, 3)
    assert_close(L.FC(3, 3, nn.Softmax(1), kernel_initializer=nn.init.eye_).make_parallel(3)(x), x.softmax(2))
    assert_close(L.Sequential(lambda x: x.mean(1)).make_parallel(3)(x), x.mean(2))


def test_prelu_has_a_slope_for_each_member():
    ensemble = L.FC(1, 1, nn.PReLU(), kernel_initializer=nn.init.ones_).make_parallel(3)
    with torch.no_grad():
        ensemble.activation.weight.copy_(torch.tensor([[1.0], [2], [3]]))
    assert ensemble(-torch.ones(1, 3, 1)).flatten().tolist() == [-1, -2, -3]


def test_in_place_steps_leave_the_input_alone():
    x = -torch.ones(2, 4)
    block = L.Sequential(nn.LeakyReLU(0.5, inplace=True))
    assert block(x).eq(-0.5).all()
    assert block.make_parallel(3)(make_parallel_input(x, 3)).eq(-0.5).all()
    assert x.eq(-1).all()


def test_backward_through_an_in_place_step():
    ensemble, x = L.Sequential(L.FC(4, 4, torch.tanh), torch.relu_, L.FC(4, 1)).make_parallel(3), torch.randn(5, 3, 4)
    outputs = ensemble(x), ensemble[2](ensemble[0](x).relu())
    assert_close(*(torch.autograd.grad(y.sum(), ensemble[0].weight) for y in outputs))


def test_a_layer_used_twice_stays_tied():
    fc = L.FC(4, 4)
    ensemble = L.Sequential(fc, fc).make_parallel(3)
    assert sum(parameter.numel() for parameter in ensemble.parameters()) == 60
    assert ensemble[0].weight is ensemble[1].weight


def test_the_forward_of_a_subclass_runs_even_between_layers_that_fuse():
    ensemble, x = L.Sequential(L.FC(4, 4), DoubledFC(4, 4), torch.relu).make_parallel(3), torch.randn(5, 3, 4)
    inner = torch.einsum("bni,noi->bno", ensemble[0](x), ensemble[1].weight)
    assert_close(ensemble(x), (2 * inner.flip(2)).relu())


def test_a_step_that_closes_over_weights_is_refused():
    fc = L.FC(4, 4)
    with pytest.raises((ValueError, TypeError), match="share"):
        L.Sequential(lambda x: fc(x)).make_parallel(3)


@pytest.mark.parametrize("outputs", [1, 8])
@pytest.mark.parametrize("use_bias", [False, True])
def test_autocast(outputs, use_bias, tuned):
    ensemble, x = L.FC(4, outputs, use_bias=use_bias).make_parallel(3), torch.randn(5, 3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        y = ensemble(x)
    y.sum().backward()
    assert (y.dtype, {p.grad.dtype for p in ensemble.parameters()}) == (torch.bfloat16, {torch.float32})
    assert_close(y.float(), ensemble(x), rtol=0.05, atol=0.05)


def test_a_gradient_of_input_gradients_equals_the_loop(tuned):
    ensemble = L.Sequential(L.FC(4, 8, F.silu), L.FC(8, 8, torch.relu), L.FC(8, 1)).make_parallel(3)
    members, x = [member(ensemble, i) for i in range(3)], torch.randn(5, 4)

    def diversity(critics):
        actions = make_parallel_input(x, 3).requires_grad_()
        slopes = F.normalize(torch.autograd.grad(critics(actions).sum(), actions, create_graph=True)[0], dim=2)
        (slopes @ slopes.mT).triu(1).sum().backward()

    def by_hand(m, x):
        return F.linear(F.linear(F.silu(F.linear(x, *m[0].parameters())), *m[1].parameters()).relu(), m[2].weight)

    diversity(ensemble)
    diversity(lambda actions: torch.stack([by_hand(m, actions[:, i]) for i, m in enumerate(members)], 1))
    for k in range(3):
        assert_close(ensemble[k].weight.grad, torch.stack([m[k].weight.grad for m in members]), rtol=1e-4, atol=1e-4)
