"""Each member is drawn as the plain module would be, or ``make_parallel`` says why it cannot be."""

import math
from functools import partial as P

import pytest
import torch
from torch import nn

from alf_lite import make_parallel, member, reset_members, stack
from alf_lite.layers import FC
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
        with pytest.raises(ValueError, match="nor init draws 'own'"):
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_untouched_modules_raise_no_alarm(dtype):
    builds = [P(nn.Linear, a, b) for a in (1, 2, 30) for b in (1, 2, 9)]
    builds += [P(nn.Embedding, 2, 1, 0), P(nn.GRU, 1, 1), P(nn.ConvTranspose1d, 1, 2, 1), P(nn.PReLU, init=0.1)]
    builds += [P(nn.MultiheadAttention, 2, 1, add_bias_kv=True), P(nn.Bilinear, 1, 1, 1), P(nn.LayerNorm, 2)]
    layers = [layer for build in builds * 10 for layer in (build(dtype=dtype), build().to(dtype).float())]
    assert make_parallel(nn.ModuleList(layers), 1).ensemble_shape == (1,)


def test_a_draw_of_exactly_zero_raises_no_alarm():
    layer = nn.Linear(4, 1, dtype=torch.bfloat16)  # it happens once in 256 times
    nn.init.zeros_(layer.bias)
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
    def __init__(self, matrix):
        super().__init__()
        self.register_buffer("matrix", matrix)

    def forward(self, x):
        return x @ self.matrix


@pytest.mark.parametrize("shape", [(2, 64), (256, 3), (64, 64)])
def test_random_features_in_a_buffer_are_not_copied_to_every_member(shape):
    with pytest.raises(ValueError, match=r"random tensor 'matrix'.*stack"):
        make_parallel(Projection(10 * torch.randn(shape)), 3)
    ensemble = make_parallel(Projection(torch.randn(shape)), 3, init=lambda member: member.matrix.normal_())
    assert not torch.equal(ensemble.matrix[0], ensemble.matrix[1])


def test_tables_and_filters_in_a_buffer_are_copied():
    grid = torch.arange(50.0)[:, None]
    angles = grid * torch.exp(-torch.arange(16) * 0.6)
    positions = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
    cosines = torch.cos(torch.pi / 50 * (grid + 0.5) * grid.T)
    for table in (positions, cosines, torch.eye(8), torch.ones(8, 8).tril(), (1 - (grid - grid.T).abs() / 4).relu()):
        assert torch.equal(make_parallel(Projection(table), 2).matrix[1], table)
