"""Calling a network, its specs and copies, and the containers."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from alf_lite import TensorSpec, make_parallel_input, make_parallel_spec, member, nest
from alf_lite import layers as L
from alf_lite import networks as N
from alf_lite.core.values import tensors_in
from tests.catalogue import ACTION, CASES, OBSERVATION
from tests.catalogue.foreign import Leaky

NETWORKS = [name for name, case in CASES.items() if isinstance(case.build(), N.Network)]


def spec(*shape):
    return TensorSpec(shape)


def shapes(values, start=0):
    return nest.map_structure(lambda value: tuple(value.shape[start:]), values)


@pytest.mark.parametrize("name", NETWORKS)
def test_specs_describe_the_calls(name):
    plain = CASES[name].build()
    ensemble = plain.make_parallel(3)
    assert (ensemble.name, ensemble.is_rnn) == (f"parallel_{plain.name}", plain.is_rnn)
    assert ensemble.state_spec == make_parallel_spec(plain.state_spec, 3)
    for net, (x,) in ((plain, CASES[name].args(5)), (ensemble, CASES[name].ensemble_args(ensemble))):
        y, state = net(x, net.initial_state(5))
        assert shapes(state, 1) == shapes(net.state_spec)
        assert bool(tensors_in(state)) == net.is_rnn
        if net.input_tensor_spec is not None:
            assert shapes(x, 1) == shapes(net.input_tensor_spec)
            drawn = nest.map_structure(lambda leaf: leaf if isinstance(leaf, torch.Tensor) else leaf.sample(), y)
            assert nest.map_structure(lambda leaf: TensorSpec.from_tensor(leaf, 1), drawn) == net.output_spec


@pytest.mark.parametrize("name", NETWORKS)
def test_no_state_means_zeros(name):
    ensemble = CASES[name].build().make_parallel(3).eval()
    (x,), zeros = CASES[name].ensemble_args(ensemble), ensemble.initial_state(5)
    assert not any(part.any() for part in tensors_in(zeros))
    for state in ((), None):
        assert_close(tensors_in(ensemble(x, state)), tensors_in(ensemble(x, zeros)))


def test_output_spec_disturbs_nothing():
    net = N.ActorDistributionNetwork(OBSERVATION, ACTION, fc_layer_params=[4], use_fc_bn=True, dropout=0.5)
    state = torch.get_rng_state()
    assert net.output_spec == spec(2)
    assert net.training and net[0].bn.num_batches_tracked == 0 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("sizes", [(), (3,), (3, 2)])
def test_a_copy_has_the_same_structure_and_new_weights(sizes):
    net = N.Sequential(L.FC(4, 4, use_bn=True), N.GRUCell(4, 2), name="brain")
    for n in sizes:
        net = net.make_parallel(n)
    net(torch.randn(5, 4))
    before = {key: value.clone() for key, value in net.state_dict().items()}
    twin = net.copy()
    assert (type(twin), twin.name, twin.state_spec) == (type(net), "parallel_" * len(sizes) + "brain", net.state_spec)
    assert shapes(twin.state_dict()) == shapes(net.state_dict())
    assert twin[0].weight.ne(net[0].weight).all() and twin[1].bias_hh.ne(net[1].bias_hh).all()
    assert not twin[0].bn.running_mean.any()
    assert_close(net.state_dict(), before)
    assert (net.copy("target").name, net.copy("target").make_parallel(2).name) == ("target", "parallel_target")


def test_the_init_of_a_copy_sees_one_member():
    twin = N.Sequential(L.FC(4, 4)).make_parallel(3).copy(init=lambda net: nn.init.eye_(net[0].weight))
    assert_close(twin[0].weight, torch.eye(4).expand(3, 4, 4))


@pytest.mark.parametrize("net", [N.LSTMCell(4, 2), N.TemporalPool(4, 2, 2, mode="avg")], ids=lambda net: net.name)
def test_the_initial_state_follows_to(net):
    state = tensors_in(net.make_parallel(3).double().to("meta").initial_state(5))
    assert {(part.device.type, part.dtype) for part in state if part.is_floating_point()} == {("meta", torch.float64)}


def test_sequential_wiring_and_state():
    net = N.Sequential(
        L.FC(4, 6), a=N.GRUCell(6, 3), b=N.LSTMCell(3, 2), c=(("input", "a"), L.NestConcat()), output={"x": ("b", "c")}
    )
    assert (net.name, net.input_tensor_spec) == ("Sequential", spec(4))
    assert net.state_spec == [(), spec(3), (spec(2), spec(2)), ()]
    x, state = torch.randn(5, 4), nest.map_structure(lambda part: part.randn((5,)), net.state_spec)
    a, first = net[1](net[0](x), state[1])
    b, second = net[2](a, state[2])
    y, new = net(x, state)
    assert type(new) is list
    assert_close((y, new), ({"x": (b, torch.cat([x, a], 1))}, [(), first, second, ()]))


def test_a_step_in_the_middle_of_a_fused_run_can_be_named(tuned):
    net = N.Sequential(a=L.FC(4, 4), b=torch.relu_, c=L.FC(4, 4), d=("a", L.FC(4, 4)), output=("a", "c", "d"))
    x = torch.randn(5, 4)
    a = net[0](x)
    assert_close(net(x), ((a, net[2](a.relu()), net[3](a)), ()))


def test_steps_as_a_list():
    net = N.Sequential(steps=[("z", "input.1", L.Scale(2)), torch.neg, (["z", "input.0"], L.NestConcat())])
    assert net((torch.ones(1, 1), torch.ones(1, 1)))[0].tolist() == [[2, 1]]


def test_the_input_spec_is_inferred_where_it_can_be():
    assert N.Sequential(nn.Sequential(nn.Linear(3, 2))).input_tensor_spec == spec(3)
    assert N.Branch(torch.tanh, L.Sequential(L.FC(3, 2))).input_tensor_spec == spec(3)
    assert N.Parallel({"a": L.FC(3, 2), "b": N.GRUCell(4, 2)}).input_tensor_spec == {"a": spec(3), "b": spec(4)}
    for net in (N.Sequential(torch.tanh), N.Sequential(("input.0", L.FC(3, 2))), N.Parallel([torch.tanh, L.FC(3, 2)])):
        assert net.input_tensor_spec is None
        with pytest.raises(ValueError, match="pass input_tensor_spec"):
            _ = net.output_spec


def test_branch_and_parallel():
    fc, cell, x, h = L.FC(4, 2), N.GRUCell(4, 3), torch.randn(5, 4), torch.randn(5, 3)
    branch, parallel = N.Branch(z=fc, a=cell), N.Parallel([fc, {"a": cell}])
    assert (branch.state_spec, parallel.state_spec) == ({"z": (), "a": spec(3)}, [(), {"a": spec(3)}])
    assert parallel.networks == [fc, {"a": cell}]
    y = cell(x, h)[0]
    assert_close(branch(x, {"a": h, "z": ()}), ({"z": fc(x), "a": y}, {"z": (), "a": y}))
    assert_close(parallel([-x, {"a": x}], [(), {"a": h}]), ([fc(-x), {"a": y}], [(), {"a": y}]))
    assert_close(N.Branch(fc, fc)(x), ((fc(x), fc(x)), ()))


def test_branches_may_have_any_keys():
    keys = ["train", "a.b", "a_b", "", "networks"]
    net = N.Branch({key: L.Scale(i) for i, key in enumerate(keys)})
    assert {key: y.item() for key, y in net(torch.ones(1))[0].items()} == {key: i for i, key in enumerate(keys)}


def test_residue():
    fc, cell, x, h = L.FC(4, 4), N.GRUCell(4, 4), torch.randn(5, 4), torch.randn(5, 4)
    assert_close(N.Residue(fc)(x), ((x + fc(x)).relu(), ()))
    y = cell(x, h)[0]
    assert_close(N.Residue(cell, activation=nn.Softmax(1))(x, h), ((x + y).softmax(1), y))
    assert_close(N.Residue(lambda x: x.mul_(2), activation=None)(x)[0], 3 * x)


def test_network_wrapper():
    net, x = N.NetworkWrapper(lambda x, total: (x * total, total + x), spec(), spec()), torch.full((1,), 3.0)
    assert_close(net(x, net(x)[1]), (x * 3, x * 2))
    assert_close(N.NetworkWrapper(torch.neg, spec()).make_parallel(2)(x), (-x.expand(1, 2), ()))


def test_with_prior():
    net, x = N.WithPrior(N.Sequential(L.FC(4, 4, use_bn=True)), scale=3).make_parallel(3).train(), torch.randn(5, 4)
    weights = torch.cat([net.network[0].weight, net.prior[0].weight])
    assert len(weights.unique(dim=0)) == 6
    assert [p.requires_grad for p in net.parameters()] == [True] * 3 + [False] * 3
    net.requires_grad_(True)
    y, state = net(x)
    y.square().sum().backward()
    assert [p.grad is not None for p in net.parameters()] == [True] * 3 + [False] * 3
    assert not net.prior[0].bn.running_mean.any()
    assert_close((y, state), (net.network(x)[0] + 3 * net.prior(x)[0], ()))


def test_a_recurrent_prior_has_a_state_of_its_own():
    net, x = N.WithPrior(N.GRUCell(4, 2)), torch.randn(3, 5, 4)
    (own, first), (prior, second) = net.network.unroll(x), net.prior.unroll(x)
    assert_close(net.unroll(x), (own + prior, (first, second)))


def test_shared_input_with_a_skip_connection_and_as_many_rows_as_members():
    ensemble = N.Sequential(a=L.FC(4, 4), b=(("input", "a"), L.AddN())).make_parallel(4)
    x = torch.randn(4, 4)
    assert_close(ensemble(x)[0], torch.stack([member(ensemble, i)(x)[0] for i in range(4)], 1))


def test_a_network_with_no_layers_still_has_a_member_axis():
    x = torch.randn(5, 4)
    assert_close(N.EncodingNetwork(OBSERVATION).make_parallel(3)(x)[0], make_parallel_input(x, 3))


def test_a_shared_observation_with_an_action_for_each_member():
    critics = N.CriticNetwork((OBSERVATION, ACTION), joint_fc_layer_params=[8]).make_parallel(3)
    observation, actions = torch.randn(3, 4, requires_grad=True), torch.randn(3, 3, 2)
    q = critics((observation, actions))[0]
    wanted = torch.stack([member(critics, i)((observation, actions[:, i]))[0] for i in range(3)], 1)
    assert_close(q, wanted)
    assert_close(*(torch.autograd.grad(value.sum(), observation) for value in (q, wanted)))


def test_an_ensemble_of_ensembles_shares_either_axis():
    net, x = N.Sequential(L.FC(4, 2)).make_parallel(2).make_parallel(3), torch.randn(5, 4)
    full = net(x[:, None, None].repeat(1, 3, 2, 1))[0]
    assert_close([net(x)[0], net(make_parallel_input(x, 3))[0]], [full, full])


def test_a_subclass_with_its_own_forward_is_a_whole_network():
    ensemble, x = N.Sequential(Leaky(), L.Reshape(1)).make_parallel(3), torch.randn(2, 5, 4)
    fc = ensemble[0].fc
    total = fc(make_parallel_input(x[0], 3)) / 2 + fc(make_parallel_input(x[1], 3))
    y, state = ensemble.unroll(x)
    assert_close((y[1], state), (total.sum(2, keepdim=True), [total, ()]))
