"""Both paths of the linear kernel against separate ``torch.nn`` networks in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import alf_lite
from alf_lite import _torch, layers
from alf_lite.kernels import linear, linear_compiled, norms
from alf_lite.kernels.activations import FUSED

ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Mish, nn.Identity]


@pytest.fixture(params=["portable", "compiled"])
def path(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(linear_compiled, "is_tunable", lambda *tensors: False)
    else:
        request.getfixturevalue("tuned")


def build(activation=nn.Tanh, norm=False, outputs=1, bias=True, ending=(), n=5):
    def one():
        middle = [nn.Linear(9, 12, bias), *[nn.LayerNorm(12)] * norm, activation()]
        last = [nn.Linear(12, outputs, bias), *(part() for part in ending)]
        member = nn.Sequential(nn.Linear(7, 9, bias), activation(), *middle, *last)
        for weight in member.parameters():
            weight.data += 0.3 * torch.randn_like(weight)
        return member

    members = [one() for _ in range(n)]
    return alf_lite.stack(members), [member.double() for member in members]


def loop(members):
    return lambda x: torch.stack([member(x[:, i].double()) for i, member in enumerate(members)], 1)


def assert_same_gradients(loss, ensemble, members, x):
    weights = list(ensemble.parameters())
    x_grad, *got = torch.autograd.grad(loss(ensemble, x), [x, *weights], materialize_grads=True)
    theirs = [weight for member in members for weight in member.parameters()]
    wanted_x, *wanted = torch.autograd.grad(loss(loop(members), x), [x, *theirs], materialize_grads=True)
    assert_close(x_grad, wanted_x)
    for i, (weight, grad) in enumerate(zip(weights, got, strict=True)):
        assert_close(grad, torch.stack(wanted[i :: len(weights)]))
        assert grad.stride() == weight.stride()


def assert_close(got, wanted):
    torch.testing.assert_close(got.double(), wanted.double(), rtol=0, atol=3e-5 * float(wanted.detach().abs().max()))


def squares(function, x):
    return (function(x) + 1).square().sum()


def diversity(function, x):
    (slopes,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    return nn.functional.normalize(slopes, dim=-1).sum(1).square().mean()


def test_every_fused_activation_is_tested():
    assert {kind.__name__.lower() for kind in ACTIVATIONS} >= {name.replace("_", "") for name in FUSED}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("norm, outputs, bias", [(False, 1, True), (True, 8, False)])
def test_outputs_and_gradients(path, activation, norm, outputs, bias):
    ensemble, members = build(activation, norm, outputs, bias, ending=[activation] * norm)
    x = torch.randn(20, 5, 7, requires_grad=True)
    assert_close(ensemble(x), loop(members)(x))
    with torch.no_grad():
        assert_close(ensemble(x), loop(members)(x))
    assert_same_gradients(squares, ensemble, members, x)
    assert_same_gradients(diversity, ensemble, members, x)


@pytest.mark.parametrize("shape", [(1, 5, 7), (600, 5, 7), (6, 5, 3, 7), (0, 5, 7)])
@pytest.mark.parametrize("shared", [False, True])
def test_inference_at_any_batch_shape(path, shape, shared):
    ensemble, members = build(norm=True, outputs=6)
    x = torch.randn(shape)
    x = x[:, :1].expand(shape) if shared else x
    with torch.inference_mode():
        torch.testing.assert_close(ensemble(x), loop(members)(x).float(), rtol=1e-4, atol=1e-5)


def test_a_shared_input_gets_a_gradient_for_each_member(path):
    ensemble, members = build()
    x = alf_lite.make_parallel_input(torch.randn(600, 7), 5).requires_grad_()
    assert_same_gradients(squares, ensemble, members, x)


def test_a_graph_can_be_used_twice_and_only_if_retained(path):
    ensemble, _ = build(nn.SiLU, norm=True)
    loss = squares(ensemble, torch.randn(20, 5, 7))
    first = torch.autograd.grad(loss, list(ensemble.parameters()), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, list(ensemble.parameters())), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_changing_a_weight_before_backward_is_an_error(path):
    ensemble, _ = build()
    loss = squares(ensemble, torch.randn(20, 5, 7))
    with torch.no_grad():
        ensemble[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_the_caller_may_write_into_the_output_and_keeps_its_gradient(path):
    ensemble, members = build(outputs=8)
    x = torch.randn(20, 5, 7, requires_grad=True)
    assert_same_gradients(lambda function, x: function(x).add_(1).relu_().square().sum(), ensemble, members, x)
    ensemble, _ = build(outputs=8, ending=[nn.Tanh])
    grad = torch.ones(5, 20, 8).transpose(0, 1)
    ensemble(x).backward(grad)
    assert (grad == 1).all()


def test_tied_and_reused_weights(path):
    layer = nn.Linear(7, 7)
    ensemble = alf_lite.make_parallel(nn.Sequential(layer, nn.Tanh(), layer), 5)
    members = [alf_lite.member(ensemble, i).double() for i in range(5)]
    x = torch.randn(20, 5, 7, requires_grad=True)
    for loss in (squares, diversity):
        assert_same_gradients(lambda f, x, loss=loss: loss(lambda x: f(f(x)), x), ensemble, members, x)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_tied_weights_and_dropout_under_compile(backend):
    def run(x):
        return linear.chain(x, [linear.Block(weight, activation="tanh", dropout=0.5), linear.Block(weight)])

    weight, x, found = torch.randn(3, 7, 7, requires_grad=True), torch.randn(9, 3, 7, requires_grad=True), []
    torch.compiler.reset()
    for function in (run, torch.compile(run, backend=backend, fullgraph=True)):
        torch.manual_seed(0)
        found.append(torch.autograd.grad(squares(function, x), [x, weight]))
    torch.testing.assert_close(*found)


def test_epsilon_and_dropout_under_compile_with_dynamic_shapes():
    def run(x, eps, dropout):
        h = linear.chain(x, [linear.Block(weight, eps=eps, dropout=dropout)])
        return norms.layer_norm(h, [16], weight[..., 0], weight[..., 1], eps)

    weight = torch.randn(3, 16, 7)
    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, *options in ((9, 0.1, 0.25), (20, 0.1, 0.25), (20, 3.0, 0.5)):
        x, found = torch.randn(rows, 3, 7), []
        for function in (run, compiled):
            torch.manual_seed(0)
            found.append(function(x, *options))
        torch.testing.assert_close(*found)


def test_frozen_weights_get_no_gradient(path):
    ensemble, members = build(norm=True)
    ensemble[2].requires_grad_(False)
    x = torch.randn(20, 5, 7)
    squares(ensemble, x).backward()
    squares(loop(members), x).backward()
    assert ensemble[2].weight.grad is None
    assert_close(ensemble[0].weight.grad, torch.stack([member[0].weight.grad for member in members]))


def test_checkpointing_and_batched_gradients(path):
    ensemble, members = build(nn.Mish, outputs=2)
    x = torch.randn(4, 5, 7, requires_grad=True)
    assert_same_gradients(lambda f, x: checkpoint(f, x, use_reentrant=False).square().sum(), ensemble, members, x)
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(ensemble, x, vectorize=True), jacobian(loop(members), x))


@pytest.mark.parametrize("outputs", [1, 8])
@pytest.mark.parametrize("bias", [True, False])
def test_autocast_gives_bfloat16_outputs_and_float32_gradients(path, outputs, bias):
    ensemble, members = build(norm=True, outputs=outputs, bias=bias)
    x = torch.randn(20, 5, 7)
    with torch.autocast("cpu", torch.bfloat16):
        y = ensemble(x)
    y.float().sum().backward()
    assert y.dtype == torch.bfloat16
    assert {weight.grad.dtype for weight in ensemble.parameters()} == {torch.float32}
    torch.testing.assert_close(y.double(), loop(members)(x), rtol=0.05, atol=0.05)


def test_backward_inside_autocast_keeps_float32_accuracy(tuned):
    ensemble, members = build()
    x = torch.randn(20, 5, 7)
    loss = squares(ensemble, x)
    with torch.autocast("cpu", torch.bfloat16):
        loss.backward()
    squares(loop(members), x).backward()
    assert_close(ensemble[0].weight.grad, torch.stack([member[0].weight.grad for member in members]))


def test_a_frozen_layers_input_may_be_overwritten(path):
    ensemble, members = build(outputs=7)
    x = torch.randn(20, 5, 7, requires_grad=True)
    ensemble.requires_grad_(False)
    h = x * 1
    h += ensemble(h)
    assert_close(*[torch.autograd.grad(y.square().sum(), x)[0] for y in (h, x + loop(members)(x))])


def test_a_dispatch_mode_sees_every_operator_of_a_prepared_chain(path):
    x, other = torch.randn(2, 20, 5, 7)
    run = linear.prepare(x, [linear.Block(torch.randn(5, 3, 7), activation="relu")])
    assert_close(make_fx(lambda x: run(x))(x)(other), run(other))
    with FlopCounterMode(display=False) as counter:
        run(x)
    assert counter.get_total_flops() == 2 * 20 * 5 * 7 * 3


@pytest.mark.parametrize("members", [(), (3,)])
@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("gain, offset", [(False, False), (True, False), (False, True)])
def test_norms_with_and_without_gain_and_offset(path, members, rms, gain, offset):
    x, eye = torch.randn(9, *members, 6), torch.eye(6).expand(*members, 6, 6)
    gain, offset = (torch.randn(*members, 6) if present else None for present in (gain, offset))
    wanted = (nn.RMSNorm if rms else nn.LayerNorm)(6, 1e-3)(x) * (1 if gain is None else gain)
    y = linear.chain(x, [linear.Block(eye, None, gain, offset, 1e-3, rms=rms)])
    assert_close(y, wanted + (0 if offset is None else offset))


@pytest.mark.parametrize("depth", [1, 2])
def test_dropout_comes_before_the_activation(path, depth):
    blocks = [linear.Block(torch.ones(2, 1, 1))] * (depth - 1)
    blocks.append(linear.Block(torch.ones(2, 50, 1), activation="sigmoid", dropout=0.5))
    y = linear.chain(torch.ones(100, 2, 1), blocks)
    assert_close(y.unique(), torch.tensor([0.0, 2.0]).sigmoid())


@pytest.mark.parametrize("depth", [1, 2])
def test_some_members_and_routed_rows(path, depth):
    blocks = [linear.Block(torch.randn(4, 7, 7), torch.randn(4, 7), activation="tanh")] * depth
    x, index = torch.randn(6, 2, 7), torch.tensor([3, 0, 3, 1, 1, 3])
    every = linear.chain(x[:, None].expand(6, 4, 2, 7), blocks)
    some = x[:, None].expand(6, 6, 2, 7)
    assert_close(linear.prepare_members(some, blocks)(some, index), every[:, index])
    if (y := linear.routed(x, index, blocks)) is not None:
        assert_close(y, every[range(6), index])


def test_a_prepared_chain_follows_its_weights_memory(path):
    weight, bias = nn.Parameter(torch.randn(3, 3, 3)), nn.Parameter(torch.randn(3, 3))
    x, blocks = torch.randn(4, 3, 3), [linear.Block(weight, bias)] * 2
    with torch.no_grad():
        run = linear.prepare(x, blocks)
        for change in (lambda t: t, lambda t: t.add_(1), lambda t: t * 2, lambda t: t.mT):
            weight.data, bias.data = change(weight.data), change(bias.data)
            once = torch.einsum("noi,bni->bno", weight, x) + bias
            assert_close(run(x), torch.einsum("noi,bni->bno", weight, once) + bias)


@pytest.mark.parametrize("kind", [nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.BatchNorm1d])
@pytest.mark.parametrize("spoil", [lambda t: t[0], lambda t: t[:1], lambda t: t[..., :1]])
def test_a_parameter_of_another_shape_is_refused(path, kind, spoil):
    make = lambda: kind(3, 3) if kind in (nn.Linear, nn.GroupNorm) else kind(3)  # noqa: E731
    for name, _ in make().named_parameters():
        ensemble = alf_lite.stack([make() for _ in range(3)])
        weight = getattr(ensemble, name)
        weight.data = spoil(weight.data).clone()
        with pytest.raises(ValueError, match="expected"):
            ensemble(torch.randn(3, 3, 3))


def test_fused_adam_agrees_with_the_default(path):
    first = layers.Sequential(layers.FC(7, 9, torch.relu), layers.FC(9, 1)).make_parallel(3)
    second, x = copy.deepcopy(first), torch.randn(20, 3, 7)
    for ensemble, fused in ((first, True), (second, False)):
        weights = list(ensemble.parameters())
        for weight, grad in zip(weights, torch.autograd.grad(squares(ensemble, x), weights), strict=True):
            weight.grad = grad
        torch.optim.Adam(weights, 0.1, fused=fused).step()
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_at_full_size_with_the_default_rules():
    members = [nn.Sequential(nn.Linear(23, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 1)) for _ in range(20)]
    ensemble, x = alf_lite.stack(members), torch.randn(256, 20, 23, requires_grad=True)
    assert torch.equal(ensemble(x), ensemble(x))
    assert_same_gradients(squares, ensemble, [member.double() for member in members], x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_half_precision_that_the_processor_lacks_gives_the_numbers_of_torchs_own(dtype, autocast, monkeypatch):
    stored, found = torch.float32 if autocast else dtype, []
    x, *weights = (
        torch.randn(shape).to(stored).requires_grad_() for shape in [(9, 3, 7), (3, 5, 7), (3, 5), (3, 2, 5)]
    )
    blocks, index = [linear.Block(*weights[:2], activation="tanh"), linear.Block(weights[2])], torch.tensor([2, 0, 2])
    for emulates in (False, True):
        monkeypatch.setattr(_torch, "emulates", lambda _, emulates=emulates: emulates)
        with torch.autocast("cpu", dtype, enabled=autocast):
            outputs = linear.chain(x, blocks), linear.prepare_members(x, blocks)(x, index)
        found.append([*outputs, *torch.autograd.grad(sum(outputs).sum(), [x, *weights])])
    assert found[1][0].dtype == dtype and all(grad.is_contiguous() for grad in found[1][3:])
    precision = torch.finfo(dtype).eps
    torch.testing.assert_close(*found, rtol=2 * precision, atol=8 * precision)
