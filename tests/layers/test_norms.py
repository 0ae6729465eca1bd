"""The layers that keep running statistics, and the shipped critics that use them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from alf_lite import InputError, TensorSpec, call_members, from_config, member, reset_members
from alf_lite import layers as L
from alf_lite import networks as N
from tests.networks.test_ready_made import affine, parts, randomised
from tests.probes import observe


def test_the_running_normaliser_has_the_statistics_of_all_its_input():
    norm, x = L.RunningNormalizer(4, eps=0).double().make_parallel(3), torch.randn(10, 3, 2, 4).double() * 5 + 100
    outputs = [norm(part) for part in x.split([1, 0, 6, 3])]
    variance, mean = torch.var_mean(x, (0, 2), correction=0, keepdim=True)
    assert_close((outputs[-1], norm.eval()(x)), (((x - mean) / variance.sqrt())[7:], (x - mean) / variance.sqrt()))
    assert norm.count.tolist() == [20] * 3
    reset_members(norm, [1])
    assert norm.count.tolist() == [20, 0, 20] and torch.equal(norm(x)[:, 1], x[:, 1])


def test_the_running_normaliser_can_leave_updates_to_the_caller_and_clip():
    norm = L.RunningNormalizer((), clip_value=2, auto_update=False)
    norm.update(torch.tensor([10, 14]))
    assert norm(torch.tensor([11.0, 100])).tolist() == [-0.5, 2] and norm.count == 2


def test_batch_renorm_is_batch_norm_until_it_is_warm():
    norm, x = randomised(L.BatchRenorm(4, warmup_steps=2)), torch.randn(7, 4)
    wanted = F.batch_norm(x, None, None, norm.weight, norm.bias, True, eps=1e-3)
    assert [torch.allclose(norm(x), wanted, atol=1e-5) for _ in range(3)] == [True, True, False]


def test_batch_renorm_corrects_towards_the_running_statistics():
    norm = L.BatchRenorm(2, eps=0, momentum=0.5, warmup_steps=0)
    x = torch.tensor([[-1.0, 0], [3, 20]], requires_grad=True)  # means 1 and 10, deviations 2 and 10
    y = norm(x)
    assert_close(y, torch.tensor([[-1.0, 5 - 3], [3, 5 + 3]]))  # the second feature meets r_max and d_max
    assert torch.autograd.grad(y.sum(), x)[0].abs().max() < 1e-6  # r and d pass no gradient
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0.5, 5], [2.5, 50.5])
    assert_close(norm.eval()(x), (x - norm.running_mean) / norm.running_var.sqrt())


@pytest.mark.parametrize("norm", [L.RunningNormalizer(4), L.BatchRenorm(4, momentum=0.5)], ids=repr)
def test_statistics_follow_the_steps_and_members_that_ran(norm):
    net, x = N.Sequential(norm, input_tensor_spec=TensorSpec((4,))).make_parallel(3), torch.randn(3, 5, 4)
    plain = member(net, 0)
    assert_close(net.unroll(x)[0][:, :, 0], torch.stack([plain(step)[0] for step in x]))
    call_members(net, [0], x[0])
    plain(x[0])
    assert_close(member(net, 0).state_dict(), plain.state_dict())
    assert net[0].count[1] < net[0].count[0]


def test_compiled_gradients_use_the_statistics_of_the_forward_pass():
    norms = L.Sequential(L.RunningNormalizer(4), L.BatchRenorm(4, momentum=0.5, warmup_steps=1)).make_parallel(3)
    twin, compiled = copy.deepcopy(norms), torch.compile(norms, fullgraph=True, backend="aot_eager")
    for step in range(3):
        args = [torch.randn(5, 3, 4) * (1 + step)]
        assert_close(observe(norms, args, compiled), observe(twin, args), rtol=1e-4, atol=1e-4)


def test_bad_arguments_and_calls_are_named():
    for cls, name, value in [
        (L.RunningNormalizer, "clip_value", -1),
        (L.BatchRenorm, "momentum", 99),
        (L.BatchRenorm, "r_max", 0.5),
    ]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            cls(4, **{name: value})
    with pytest.raises(InputError, match=r"\[B, 3, ..., 3\], got \[5, 3\]"):
        L.RunningNormalizer(3).make_parallel(3)(torch.ones(5, 3))
    with pytest.raises(InputError, match="more than one row"):
        L.BatchRenorm(4)(torch.ones(1, 4))


def test_the_shipped_simba_critic():
    critics = from_config("simba_critic.gin", ["WIDTH = 6", "INNER_WIDTH = 24"])
    net, o, a = member(randomised(critics), 1), torch.randn(7, 17) * 3 + 5, torch.randn(7, 6)
    (first, *inner, last), (*norms, final) = parts(net), parts(net, nn.LayerNorm)
    h = affine(first, torch.cat([(o - o.mean(0)) / o.std(0, correction=0), a], 1))
    for norm, up, down in zip(norms, inner[::2], inner[1::2], strict=True):
        h = h + affine(down, affine(up, norm(h)).relu())
    assert len(norms) == 2
    assert_close(critics((o, a))[0][:, 1], affine(last, final(h))[:, 0], rtol=1e-4, atol=1e-4)


def test_the_shipped_crossq_critic():
    net = member(from_config("crossq_critic.gin", ["WIDTH = 6"]), 1)
    o, a = torch.randn(7, 17), torch.randn(7, 6)
    h = torch.cat([o, a], 1)
    for fc in parts(net):
        y = affine(fc, F.batch_norm(h, None, None, training=True, eps=1e-3))
        h = y.relu()
    assert_close(net((o, a))[0], y[:, 0], rtol=1e-4, atol=1e-4)
