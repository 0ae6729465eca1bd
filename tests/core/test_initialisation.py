"""Each member is initialised as the plain module would be, or ``make_parallel`` says why it cannot be."""

import copy
import math
import pickle
import random
from functools import partial as P

import pytest
import torch
from torch import nn

from alf_lite import TensorSpec, make_parallel, member, reset_members, stack
from alf_lite.layers import FC
from alf_lite.networks import EncodingNetwork, WithPrior
from tests.by_member import Custom


def with_parameter(value):
    return Custom(lambda m, x: m.fc(x) * m.own, own=nn.Parameter(value))


def all_differ(stacked):
    return len(stacked.flatten(1).unique(dim=0)) == len(stacked)


def test_each_member_has_the_plain_distribution():
    ensemble = make_parallel(nn.Linear(23, 256), 10)
    largest = ensemble.weight.abs().flatten(1).amax(1)
    assert ((largest > 0.2) & (largest <= 0.2086)).all() and all_differ(ensemble.bias)


def test_init_sees_one_member_at_a_time():
    def init(conv):
        assert type(conv) is nn.Conv2d
        nn.init.kaiming_normal_(conv.weight, mode="fan_out")

    ensemble = make_parallel(nn.Conv2d(32, 32, 3), 4, init)
    assert ensemble.weight.flatten(1).std(1).tolist() == pytest.approx([0.0833] * 4, rel=0.03)
    assert all_differ(ensemble.weight) and all_differ(ensemble.bias)


def test_seed_fixes_the_ensemble_and_the_module_is_left_alone():
    module = Custom(None, norm=nn.BatchNorm1d(4), attention=nn.MultiheadAttention(4, 2))
    module.norm(torch.randn(5, 4))
    before, states = {key: t.clone() for key, t in module.state_dict().items()}, []
    for _ in range(2):
        torch.manual_seed(1)
        states.append(make_parallel(module, 3).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)
    assert all_differ(states[0]["fc.weight"]) and all_differ(states[0]["attention.in_proj_weight"])
    assert not states[0]["norm.running_mean"].any() and not states[0]["attention.out_proj.bias"].any()


def test_parents_are_reset_after_their_children():
    class Small(Custom):
        def reset_parameters(self):
            self.fc.weight.data.mul_(0.01)
            self.own = nn.Parameter(torch.randn(4))

    module = Small(None)
    module.reset_parameters()
    ensemble = make_parallel(module, 20)
    assert (ensemble.fc.weight.abs().flatten(1).amax(1) > 0.002).all() and ensemble.fc.weight.abs().max() <= 0.005
    assert all_differ(ensemble.own)


def test_reset_that_needs_arguments_is_left_to_init():
    class Scaled(Custom):
        def reset_parameters(self, std):
            nn.init.normal_(self.own, std=std)

    module = Scaled(None, own=nn.Parameter(torch.randn(500)))
    with pytest.raises(ValueError, match=r"'own'.*init="):
        make_parallel(module, 2)
    assert make_parallel(module, 2, lambda m: m.reset_parameters(3)).own.std().item() == pytest.approx(3, rel=0.1)


def test_stack_needs_no_working_reset():
    class Unfinished(Custom):
        def reset_parameters(self):
            raise NotImplementedError

    ensemble = stack([Unfinished(None), Unfinished(None)])
    with pytest.raises(ValueError, match="Unfinished cannot be reset: NotImplementedError"):
        reset_members(ensemble)


def test_an_ensemble_inside_is_drawn_again():
    weight = make_parallel(nn.Sequential(make_parallel(nn.Linear(4, 4), 2)), 3)[0].weight
    assert weight.shape == (3, 2, 4, 4) and all_differ(weight.flatten(0, 1))


@pytest.mark.parametrize(
    "value",
    [torch.zeros(4), torch.full((2, 4), -0.5), torch.tensor(1e-5), torch.tensor(math.log(1 / 0.07)), torch.ones(0)],
)
def test_constant_parameter_is_copied(value):
    assert torch.equal(make_parallel(with_parameter(value), 3).own, value.expand(3, *value.shape))


@pytest.mark.parametrize("shape", [(), (1,), (2, 4)])
def test_random_parameter_without_a_reset(shape):
    module = nn.Sequential(with_parameter(torch.randn(shape)))
    with pytest.raises(ValueError, match=r"Sequential.0 \(Custom\) has the parameter 'own'.*stack\(\[build\(\)"):
        make_parallel(module, 3)
    for init in (lambda m: None, lambda m: m[0].own.mul_(0.1)):
        with pytest.raises(ValueError, match="nor init sets 'own'"):
            make_parallel(module, 3, init)
    assert all_differ(make_parallel(module, 3, lambda m: m[0].own.normal_(5))[0].own.view(3, -1))
    assert (make_parallel(module, 3, lambda m: m[0].own.fill_(5))[0].own == 5).all()


@pytest.mark.parametrize(
    "init",
    [
        lambda m: setattr(m, "fc", nn.Linear(4, 4)),
        lambda m: setattr(m.fc, "bias", nn.Parameter(torch.zeros(1))),
        lambda m: setattr(m.fc, "bias", None),
        lambda m: m.fc.requires_grad_(False),
        lambda m: m.register_buffer("extra", torch.zeros(1)),
    ],
)
def test_init_may_only_set_values(init):
    with pytest.raises(ValueError, match="init must only set the values"):
        make_parallel(Custom(None), 3, init)


def test_init_may_assign_new_tensors():
    def init(layer):
        layer.weight = nn.Parameter(torch.rand(4, 4) + 5)
        layer.bias.data = torch.ones(4)

    ensemble = make_parallel(nn.Linear(4, 4), 3, init)
    assert ensemble.weight.min() >= 5 and all_differ(ensemble.weight) and (ensemble.bias == 1).all()


def cleanrl(layer, gain=2**0.5):
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)


BY_HAND = {
    "orthogonal and zero": (P(nn.Linear, 8, 64), cleanrl),
    "value head": (P(nn.Linear, 64, 1), P(cleanrl, gain=1.0)),
    "orthogonal convolution": (P(nn.Conv2d, 4, 8, 3, bias=False), lambda m: nn.init.orthogonal_(m.weight)),
    "orthogonal, default scale": (P(nn.Linear, 16, 16), lambda m: nn.init.orthogonal_(m.weight, 0.2)),
    "zero bias": (P(nn.Linear, 8, 1), lambda m: m.bias.zero_()),
    "small last layer": (P(nn.Linear, 64, 1), lambda m: m.weight.uniform_(-3e-3, 3e-3)),
    "xavier": (P(nn.Linear, 16, 16), lambda m: nn.init.xavier_uniform_(m.weight)),
    "normal, default scale": (P(nn.Linear, 768, 4), lambda m: m.weight.normal_(0, 0.02)),
    "embedding": (P(nn.Embedding, 10, 4), lambda m: m.weight.normal_(0, 0.02)),
    "forget gate": (P(nn.LSTM, 4, 4), lambda m: m.bias_hh_l0[4:8].fill_(1)),
    "zero norm": (P(nn.BatchNorm2d, 4), lambda m: m.weight.zero_()),
    "half precision": (P(nn.Linear, 16, 16, dtype=torch.bfloat16), lambda m: m.bias.zero_()),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_initialisation_by_hand_is_never_replaced_in_silence(name):
    build, init = BY_HAND[name]
    module = nn.Sequential(FC(2, 2), build())
    with torch.no_grad():
        init(module[1])
    with pytest.raises(ValueError, match=r"Sequential.1 .* set by hand.*init=.*stack"):
        make_parallel(module, 2)
    for drawn in (make_parallel(module, 2, lambda m: init(m[1])), stack([module, module])):
        with pytest.raises(ValueError, match="set by hand"):
            make_parallel(member(drawn, 1), 2)


def pickled(module):
    return pickle.loads(pickle.dumps(module))


def refused(module, sign="set by hand or trained"):
    with pytest.raises(ValueError, match=rf"{sign}.*make_parallel\(lambda: "):
        make_parallel(module, 2)


THROUGH_DATA = {
    "as GPT": (P(nn.Linear, 64, 64), lambda m: m.weight.data.normal_(0, 0.02)),
    "absolute": (P(nn.Linear, 16, 16), lambda m: m.weight.data.abs_()),
    "round bias": (P(nn.Linear, 8, 1), lambda m: m.bias.data.fill_(0.1)),
    "ours": (P(FC, 64, 64), lambda m: m.weight.data.mul_(0.1)),
    "our bias": (P(FC, 2, 2), lambda m: m.bias.data.add_(1e-4)),
    "norm": (P(nn.LayerNorm, 4, bias=False), lambda m: m.weight.data.mul_(1.001)),
}


@pytest.mark.parametrize("name", THROUGH_DATA)
def test_a_write_that_torch_does_not_count_shows_in_the_values(name):
    build, write = THROUGH_DATA[name]
    module = build()
    write(module)
    for form in (module, copy.deepcopy(module), pickled(module)):
        refused(form)


@pytest.mark.parametrize("build", [P(nn.Linear, 2, 1), P(FC, 2, 1), P(nn.GRUCell, 1, 1), P(nn.Embedding, 2, 1)])
@pytest.mark.parametrize("write", [torch.Tensor.abs_, torch.Tensor.neg_, lambda w: w.mul_(0.999)])
def test_any_counted_write_is_refused(build, write):
    module = build()
    with torch.no_grad():
        write(next(module.parameters()))
    refused(module.double())


def test_complex_weights_follow_the_same_rules():
    layer = nn.Linear(8, 8, dtype=torch.complex64)
    assert all_differ(make_parallel(layer, 2).weight.real)
    layer.weight.detach().neg_()
    refused(layer)


def test_our_layers_are_refused_like_stock_ones_and_copy_starts_afresh():
    layer = FC(64, 64)
    nn.init.zeros_(layer.weight), nn.init.constant_(layer.bias, 5)
    refused(layer)
    net = EncodingNetwork(TensorSpec((4,)), fc_layer_params=(8,), use_fc_bn=True)
    net(torch.randn(5, 4))[0].square().sum().backward()
    torch.optim.SGD(net.parameters(), 0.01).step()
    refused(net.requires_grad_(False))
    assert not torch.equal(net.copy()[0].weight, net[0].weight)
    trained = stack([net, net.copy()])
    reset_members(trained, [0])
    assert not trained[0].bn.running_mean.any() and not torch.equal(trained[0].weight[0], net[0].weight)


@pytest.mark.parametrize("freeze", [True, False])
def test_a_pretrained_embedding_is_refused(freeze):
    table = nn.Embedding.from_pretrained(torch.randn(50, 8), freeze=freeze)
    for module in (table, nn.Sequential(table, nn.Linear(8, 2))):
        refused(module, "replaced")


def test_a_replaced_weight_and_a_frozen_copy_are_refused():
    layer = nn.Linear(4, 4)
    refused(copy.deepcopy(layer).requires_grad_(False), "is frozen")
    layer.weight = nn.Parameter(nn.Linear(4, 4).weight.detach().clone())
    refused(layer, "replaced")


def test_a_trained_ensemble_is_refused():
    ensemble = make_parallel(nn.Linear(2, 2), 2)
    for _ in range(2):
        ensemble.weight.detach().add_(1)
    refused(ensemble)


UNTOUCHED = {
    "stock": lambda: nn.Sequential(nn.Embedding(5, 4, 0), nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.GRU(4, 4)),
    "one weight": P(nn.Linear, 3, 3, bias=False),
    "transformer": P(nn.Transformer, 4, 2, 2, 1, 8, batch_first=True),
    "ours": lambda: EncodingNetwork(TensorSpec((4,)), fc_layer_params=(8, 2), use_fc_ln=True),
    "truncated": P(FC, 2, 2, kernel_initializer=P(nn.init.trunc_normal_, a=-1, b=1)),
    "prior": lambda: WithPrior(nn.Linear(4, 1, bias=False)),
}


@pytest.mark.parametrize("name", UNTOUCHED)
@pytest.mark.parametrize("change", [copy.copy, copy.deepcopy, pickled, nn.Module.double, lambda m: m.half().float()])
def test_an_untouched_module_is_accepted_after_a_copy_or_a_conversion(name, change):
    weight = next(make_parallel(change(UNTOUCHED[name]()), 2).parameters())
    assert all_differ(weight)


def test_an_ensemble_from_the_meta_device_is_reset_only_if_all_of_it_can_be():
    with torch.device("meta"):
        stock, own = (make_parallel(m, 2) for m in (nn.BatchNorm1d(2), with_parameter(torch.zeros(2))))
    reset_members(stock.to_empty(device="cpu"))
    assert stock.running_var.eq(1).all() and stock.weight.eq(1).all()
    with pytest.raises(ValueError, match="built on the meta device"):
        reset_members(own.to_empty(device="cpu"))


def test_a_new_frozen_layer_and_inference_mode_are_accepted():
    ensemble = make_parallel(nn.Linear(2, 2).requires_grad_(False), 2)
    assert all_differ(ensemble.weight) and not ensemble.weight.requires_grad
    with torch.inference_mode():
        assert all_differ(make_parallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), 2)[0].weight)


@pytest.mark.parametrize("by_loading", [False, True])
def test_a_target_network_starts_as_a_copy_in_each_member(by_loading):
    online = nn.Linear(4, 4)
    target = nn.Linear(4, 4) if by_loading else copy.deepcopy(online)
    if by_loading:
        target.load_state_dict(online.state_dict())
    ensemble = make_parallel(nn.ModuleList([target.requires_grad_(False), online]), 3)
    assert torch.equal(ensemble[0].weight, ensemble[1].weight) and all_differ(ensemble[0].weight)


def test_attributes_that_a_reset_sets_are_each_members_own():
    class Shuffled(Custom):
        def reset_parameters(self):
            self.shift, self.noise = torch.rand(()).item(), torch.randn(4)
            random.Random(self.shift).shuffle(self.order)

    module = Shuffled(None, order=list(range(20)))
    module.reset_parameters()
    ensemble = make_parallel(module, 3)
    before = [member(ensemble, i) for i in range(3)]
    reset_members(ensemble, [1])
    assert member(ensemble, 0).shift == before[0].shift
    members = [*before, member(ensemble, 1)]
    assert len({m.shift for m in members}) == len({tuple(m.order) for m in members}) == 4
    assert all_differ(torch.stack([m.noise for m in members]))


def test_a_reset_advances_the_modules_own_generator():
    class Own(Custom):
        def reset_parameters(self):
            nn.init.normal_(self.fc.weight, generator=self.generator)

    module = Own(None, generator=torch.Generator())
    module.reset_parameters()
    ensemble = make_parallel(module, 2)
    before = ensemble.fc.weight.detach().clone()
    reset_members(ensemble)
    assert all_differ(torch.cat([before, ensemble.fc.weight]))


def test_a_parameter_added_later_is_not_left_as_it_is_by_a_reset():
    ensemble = make_parallel(Custom(None), 2)
    ensemble.extra = nn.Parameter(torch.randn(2, 3))
    with pytest.raises(ValueError, match="gained the parameter 'extra'"):
        reset_members(ensemble)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_untouched_modules_raise_no_alarm(dtype):
    builds = [P(nn.Linear, a, b) for a in (1, 2, 30) for b in (1, 2, 9)]
    builds += [P(nn.Embedding, 2, 1, 0), P(nn.GRU, 1, 1), P(nn.ConvTranspose1d, 1, 2, 1), P(nn.PReLU, init=0.1)]
    builds += [P(nn.MultiheadAttention, 2, 1, add_bias_kv=True), P(nn.Bilinear, 1, 1, 1), P(nn.LayerNorm, 2)]
    layers = [layer for build in builds * 10 for layer in (build(dtype=dtype), build().to(dtype).float())]
    assert make_parallel(nn.ModuleList(layers), 1).ensemble_shape == (1,)


def test_a_draw_of_exactly_zero_raises_no_alarm():
    layer = nn.Linear(4, 1, dtype=torch.bfloat16)  # it happens once in 256 times
    layer.bias.data.zero_()
    assert make_parallel(layer, 2).bias.shape == (2, 1)


@pytest.mark.parametrize("owner", ["table", "head"])
def test_tied_weights_keep_the_distribution_of_their_owner(owner):
    model = nn.ModuleDict({"table": nn.Embedding(50, 16), "head": nn.Linear(16, 50)})
    model.table.weight = model.head.weight = model[owner].weight
    ensemble = make_parallel(model, 3)
    assert ensemble.table.weight is ensemble.head.weight
    assert ensemble.head.weight.std().item() == pytest.approx(model.head.weight.std().item(), rel=0.1)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::alf_lite.LoopWarning")
@pytest.mark.parametrize("home", [nn.utils, nn.utils.parametrizations])
def test_normalised_weights_are_drawn_through_their_parametrisation(home):
    zero, eye = torch.zeros(1, 16), torch.eye(16)
    for wrap, norm in ((home.spectral_norm, 1.0), (home.weight_norm, 1.1)):
        plain = member(make_parallel(wrap(nn.Linear(16, 16)), 2), 1)
        for _ in range(20):
            weight = plain(eye) - plain(zero)
        assert torch.linalg.matrix_norm(weight, 2).item() == pytest.approx(norm, rel=0.2)


@pytest.mark.parametrize("n", [0, -1, 1_000_001, 2.0, True, "3", None])
def test_bad_n(n):
    with pytest.raises((TypeError, ValueError), match="n must be an integer from 1 to 1,000,000"):
        make_parallel(nn.Linear(1, 1), n)


def test_too_large_an_ensemble_is_refused_before_drawing():
    layer = nn.Linear(2048, 2048)
    state = torch.get_rng_state()
    with pytest.raises(MemoryError, match="GiB"):
        make_parallel(layer, 1_000_000)
    assert torch.equal(state, torch.get_rng_state())


class Projection(nn.Module):
    def __init__(self, matrix, persistent=True):
        super().__init__()
        self.register_buffer("matrix", matrix, persistent)

    def forward(self, x):
        return x @ self.matrix


@pytest.mark.parametrize("shape", [(2,), (16,), (256, 3), (4, 4, 4)])
def test_random_features_in_a_buffer_are_not_copied_to_every_member(shape):
    with pytest.raises(ValueError, match=r"random tensor 'matrix'.*stack"):
        make_parallel(Projection(10 * torch.randn(shape)), 3)
    ensemble = make_parallel(Projection(torch.randn(shape)), 3, init=lambda member: member.matrix.normal_())
    assert not torch.equal(ensemble.matrix[0], ensemble.matrix[1])


@pytest.mark.parametrize("value", [torch.randn(1), torch.randn(3), torch.randperm(16), torch.rand(64) < 0.5])
def test_a_tensor_that_may_be_random_is_refused_unless_init_sets_it(value):
    for module in (Projection(value), Custom(None, matrix=value)):
        refused(module, "random tensor 'matrix'")
        with pytest.raises(ValueError, match="nor init sets 'matrix'"):
            make_parallel(module, 2, lambda member: None)
        assert torch.equal(make_parallel(module, 2, lambda member: member.matrix.copy_(value)).matrix[1], value)


def test_random_arrays_inside_attributes_are_refused():
    for value in ([torch.randn(3)], {"a": (1, torch.randn(40))}, torch.randn(4, 4).numpy()):
        refused(Custom(None, features=value), "random tensor 'features'")
    assert make_parallel(Custom(None, bins=[torch.linspace(0, 1, 20).numpy()]), 2).bins[0][-1] == 1


def test_constants_and_unsaved_tables_are_copied():
    angles = torch.arange(50.0)[:, None] * torch.exp(-torch.arange(16) * 0.6)
    tables = [
        torch.ones(3, 3, dtype=torch.bool).triu(1),
        torch.hann_window(8),
        angles.sin(),
        torch.tensor([0.485, 0.456, 0.406]),
    ]
    for module in (Projection(torch.full((3,), 0.3)), *[Projection(table, persistent=False) for table in tables]):
        assert torch.equal(make_parallel(module, 2).matrix[1], module.matrix)
    refused(Projection(tables[0]), "random tensor 'matrix'")
    refused(Projection(torch.randn(16), persistent=False), "random tensor 'matrix'")
