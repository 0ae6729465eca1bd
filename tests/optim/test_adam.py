"""``optim.Adam`` against one ``torch.optim.Adam`` for each member."""

import copy
import io
import pickle

import gin
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from alf_lite import ConfigError, _torch, flat_parameters, load_config, make_parallel, member, optim, reset_members
from alf_lite.optim import update as optim_update

N = 4
RATES = [0.1, 0.01, 0.01, 0.03]
SETTINGS = {
    "uniform": {"lr": 0.01},
    "uniform decay": {"lr": 0.01, "weight_decay": 0.1},
    "uniform decoupled": {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True},
    "torch's keywords": {"amsgrad": True, "maximize": True, "betas": (0.5, 0.5), "foreach": False, "fused": False},
    "lr and torch's keywords": {"lr": RATES, "amsgrad": True, "maximize": True, "betas": (0.5, 0.5)},
    "equal values": {"lr": [0.01] * N, "eps": [1e-3] * N},
    "lr": {"lr": RATES},
    "lr with a zero": {"lr": [0.1, 0.0, 0.2, 0.0]},
    "lr and decay": {"lr": RATES, "weight_decay": 0.1},
    "lr and decoupled": {"lr": RATES, "weight_decay": 0.1, "decoupled_weight_decay": True},
    "beta1": {"betas": ([0.0, 0.5, 0.9, 0.9], 0.99)},
    "beta2": {"betas": (0.9, [0.0, 0.5, 0.9, 0.9])},
    "eps": {"eps": [1e-8, 1e-3, 1e-3, 1.0]},
    "decay": {"weight_decay": [0.0, 0.1, 0.1, 1.0]},
    "decoupled": {"weight_decay": [0.0, 0.1, 0.1, 1.0], "decoupled_weight_decay": True},
    "all": {"lr": RATES, "betas": ([0.5, 0.6, 0.7, 0.8], [0.9, 0.8, 0.7, 0.6]), "eps": RATES, "weight_decay": RATES},
}
SCHEDULERS = {
    "StepLR": lambda o, top: lr_scheduler.StepLR(o, 2, 0.5),
    "MultiStepLR": lambda o, top: lr_scheduler.MultiStepLR(o, [1, 4]),
    "ExponentialLR": lambda o, top: lr_scheduler.ExponentialLR(o, 0.9),
    "LambdaLR": lambda o, top: lr_scheduler.LambdaLR(o, lambda step: step / 4),
    "LinearLR": lambda o, top: lr_scheduler.LinearLR(o),
    "PolynomialLR": lambda o, top: lr_scheduler.PolynomialLR(o),
    "CosineAnnealingLR": lambda o, top: lr_scheduler.CosineAnnealingLR(o, 5, eta_min=top / 10),
    "CosineAnnealingWarmRestarts": lambda o, top: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "OneCycleLR": lambda o, top: lr_scheduler.OneCycleLR(o, 3 * top, 10),
    "CyclicLR": lambda o, top: lr_scheduler.CyclicLR(o, top, 3 * top, 3),
    "ReduceLROnPlateau": lambda o, top: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o, top: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [3]
    ),
}


def build(n=N, dtype=torch.float64):
    return make_parallel(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)), n).to(dtype)


def own(settings, i):
    """The settings of member i."""
    if isinstance(settings, dict):
        return {name: own(value, i) for name, value in settings.items()}
    if isinstance(settings, tuple):
        return tuple(own(value, i) for value in settings)
    return settings[i] if isinstance(settings, list) else settings


class Pair:
    """An ensemble under our Adam, and its members under torch's."""

    def __init__(self, ensemble, **settings):
        self.ensemble, self.settings = ensemble, settings
        self.optimizer = optim.Adam(ensemble.parameters(), **settings)
        self.members, self.stock = map(list, zip(*map(self.single, range(N)), strict=True))

    def single(self, i):
        plain = member(self.ensemble, i)
        return plain, torch.optim.Adam(plain.parameters(), **own(self.settings, i))

    def reset(self, i):
        reset_members(self.ensemble, [i], self.optimizer)
        self.members[i], self.stock[i] = self.single(i)

    def step(self, skip=(), strided=False, **tolerance):
        for name, parameter in self.ensemble.named_parameters():
            grad = torch.randn_like(parameter) * (torch.rand(parameter.shape, device=parameter.device) > 0.3)
            parameter.grad = None if name in skip else grad.mT.contiguous().mT if strided else grad
            for i, plain in enumerate(self.members):
                plain.get_parameter(name).grad = None if name in skip else grad[i].clone()
        for optimizer in (self.optimizer, *self.stock):
            optimizer.step()
        for name, parameter in self.ensemble.named_parameters():
            wanted = torch.stack([plain.get_parameter(name) for plain in self.members])
            torch.testing.assert_close(parameter, wanted, **(tolerance or {"rtol": 1e-10, "atol": 1e-12}))


def train(ensemble, optimizer, steps, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        ensemble(torch.full((2, N, 3), step / 10)).square().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


@pytest.fixture(params=["fused", "portable"])
def path(request, monkeypatch):
    """Each form of the step in turn. The portable one runs as it would on a torch without the private kernels."""
    if request.param == "portable":
        monkeypatch.setattr(_torch, "fused_adam", None)
        monkeypatch.setattr(_torch, "find", lambda path: None)
        for name in ("add_", "addcmul", "addcmul_", "copy_", "div", "lerp_", "mul"):
            monkeypatch.setattr(optim_update, f"_{name}", _torch.on_lists(name))


@pytest.mark.parametrize("name", SETTINGS)
def test_equals_separate_optimisers(name, path):
    pair = Pair(build(), **SETTINGS[name])
    for step in range(6):
        if step == 3:
            pair.reset(1)
        pair.step(skip=["0.bias"] if step == 4 else [])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", SETTINGS)
def test_cuda(name):
    pair = Pair(build().cuda(), **SETTINGS[name])
    for step in range(4):
        if step == 2:
            pair.reset(1)
        pair.step(rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", ["uniform", "lr", "all"])
def test_gradients_with_other_strides(name, path):
    pair = Pair(build(), **SETTINGS[name])
    for _ in range(3):
        pair.step(strided=True)


@pytest.mark.parametrize("name", ["uniform", "lr", "all"])
@pytest.mark.parametrize(
    ("dtype", "error"),
    [(torch.float32, 1e-6), (torch.bfloat16, 2e-2), (torch.float16, 3e-3), (torch.complex128, 1e-12)],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_other_dtypes(name, dtype, error):
    pair = Pair(build(dtype=dtype), **{"eps": 1e-2} | SETTINGS[name])
    for _ in range(2):
        pair.step(rtol=error, atol=error)


def test_one_step_with_two_rates():
    weight = nn.Parameter(torch.zeros(2))
    weight.grad = torch.ones(2)
    optim.Adam([weight], lr=[0.1, 0.01]).step()
    assert weight.tolist() == pytest.approx([-0.1, -0.01])


def test_a_member_reset_at_step_10000_steps_as_under_a_fresh_adam():
    pair = Pair(build(), lr=0.01)
    pair.step()
    for state in [state for optimizer in (pair.optimizer, *pair.stock) for state in optimizer.state.values()]:
        state["step"].fill_(10_000)
    pair.reset(2)
    pair.step()
    assert pair.optimizer.state[pair.ensemble[0].weight]["step"].tolist() == [10_001, 10_001, 1, 10_001]


@pytest.mark.parametrize("name", ["uniform", "lr", "all"])
def test_nan_stays_in_its_member(name, path):
    ensemble = build()
    for parameter in ensemble.parameters():
        parameter.grad = torch.ones_like(parameter)
        parameter.grad[1] = torch.nan
    optim.Adam(ensemble.parameters(), **SETTINGS[name]).step()
    assert flat_parameters(ensemble).isnan().any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("lr", [0.1, RATES], ids=["uniform", "per member"])
def test_schedulers(name, lr):
    pair = Pair(build(), lr=lr)
    schedulers = [SCHEDULERS[name](pair.optimizer, 0.1)]
    schedulers += [SCHEDULERS[name](stock, own(lr, i)) for i, stock in enumerate(pair.stock)]
    for _ in range(6):
        pair.step()
        for scheduler in schedulers:
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
    rates = [pair.optimizer.member_settings(i)["lr"] for i in range(N)]
    assert rates == pytest.approx([stock.param_groups[0]["lr"] for stock in pair.stock])


@pytest.mark.parametrize("lr", [0.0, 0.1, torch.tensor(0.1, dtype=torch.float64), RATES], ids=str)
def test_changing_one_member(lr):
    pair = Pair(build(), lr=lr)
    pair.step()
    new = {"lr": 0.5, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.2}
    pair.optimizer.set_member_settings(-1, **new)
    pair.stock[-1].param_groups[0].update(new)
    pair.step()
    assert pair.optimizer.member_settings(N - 1) == new


def test_a_scheduler_goes_on_from_a_changed_rate():
    ensemble = build(dtype=torch.float32)
    optimizer = optim.Adam(ensemble.parameters(), RATES)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    train(ensemble, optimizer, range(2), scheduler)
    optimizer.set_member_settings(1, lr=0.4)
    train(ensemble, optimizer, range(1), scheduler)
    assert [optimizer.member_settings(i)["lr"] for i in (0, 1)] == pytest.approx([0.0125, 0.2])


@pytest.mark.parametrize("name", ["uniform", "lr", "all"])
def test_resumes_bit_for_bit(name):
    def start(**settings):
        ensemble = build(dtype=torch.float32)
        optimizer = optim.Adam(ensemble.parameters(), **settings)
        return ensemble, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9)

    first, second, file = start(**SETTINGS[name]), start(), io.BytesIO()
    train(*first[:2], range(3), first[2])
    reset_members(first[0], [2], first[1])
    first[1].set_member_settings(0, lr=0.007)
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, state in zip(second, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    others = [second, copy.deepcopy(first[:2]), pickle.loads(pickle.dumps(first[:2]))]
    for run in (first, *others):
        train(*run[:2], range(3, 4))
    assert all(torch.equal(flat_parameters(run[0]), flat_parameters(first[0])) for run in others)
    for run in (first, second):
        train(*run[:2], range(4, 7), run[2])
    assert torch.equal(flat_parameters(second[0]), flat_parameters(first[0]))


def test_the_format_of_a_checkpoint():
    weight = nn.Parameter(torch.zeros(2, 1))
    weight.grad = torch.ones(2, 1)
    optimizer = optim.Adam([weight], [0.5, 0.25], (0.5, [0.5, 0.75]))
    optimizer.step()
    saved = optimizer.state_dict()
    state = {"step": [1, 1], "exp_avg": [[0.5], [0.5]], "exp_avg_sq": [[0.5], [0.25]]}
    torch.testing.assert_close(saved["state"], {0: {name: torch.tensor(value) for name, value in state.items()}})
    scale, beta2 = torch.tensor([[1, 0.5], [0.5, 0.75]], dtype=torch.float64)
    group = {"lr": 0.5, "lr_scale": scale, "betas": (0.5, beta2), "eps": 1e-8, "weight_decay": 0.0}
    switches = dict.fromkeys(["amsgrad", "maximize", "decoupled_weight_decay"], False)
    torch.testing.assert_close(saved["param_groups"], [group | switches | {"params": [0]}])


def test_a_loaded_state_is_a_copy():
    ensemble = build(dtype=torch.float32)
    first, second = (optim.Adam(ensemble.parameters(), RATES) for _ in range(2))
    second.load_state_dict(first.state_dict())
    train(ensemble, second, [1])
    assert not any(value.any() for state in first.state.values() for value in state.values())


def test_unlike_checkpoints_are_refused():
    optimizer = optim.Adam(build().parameters(), RATES)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=r"is \[4, 4, 3\], but \[3, 4, 3\] in the checkpoint"):
        optimizer.load_state_dict(optim.Adam(build(3).parameters()).state_dict())
    with pytest.raises(ValueError, match="not from alf_lite"):
        optimizer.load_state_dict(torch.optim.Adam(build().parameters()).state_dict())
    torch.testing.assert_close(optimizer.state_dict(), before)


def test_plain_parameters_beside_an_ensemble():
    plain = [nn.Parameter(torch.randn(shape)) for shape in [(), (5, 2), (7,), (0, 3)]]
    twins, ensemble = copy.deepcopy(plain), build()
    optimizer = optim.Adam([{"params": plain}, {"params": ensemble.parameters(), "lr": RATES}], 0.2)
    stock = torch.optim.Adam(twins, 0.2)
    for _ in range(3):
        for mine, theirs in zip(plain, twins, strict=True):
            mine.grad = theirs.grad = torch.randn_like(mine)
        optimizer.step()
        stock.step()
    torch.testing.assert_close(plain, twins)
    assert optimizer.member_settings(3, group=1)["lr"] == pytest.approx(0.03)
    with pytest.raises(ValueError, match="say which with group="):
        optimizer.set_member_settings(3, lr=0.1)


def test_a_module_that_is_converted_or_unfrozen_later():
    ensemble = build(dtype=torch.float32)
    ensemble[1].requires_grad_(False)
    pair = Pair(ensemble, lr=RATES)
    for module in (ensemble, *pair.members):
        module.double().requires_grad_()
    pair.step()


def test_a_closure_gives_the_gradients_and_the_loss():
    weight = nn.Parameter(torch.zeros(2))
    with torch.no_grad():
        loss = optim.Adam([weight], 0.1).step(lambda: weight.sum().backward() or 7)
    assert (loss, weight.tolist()) == (7, pytest.approx([-0.1, -0.1]))


def test_a_graph_from_before_the_step_is_refused():
    weight = nn.Parameter(torch.ones(2))
    weight.grad, loss = torch.ones(2), (weight * weight).sum()
    optim.Adam([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"lr": [0.1, 0.2]}, ValueError, "lr has 2 values for 4 members"),
        ({"lr": torch.ones(1)}, ValueError, "lr has 1 values for 4 members"),
        ({"betas": (0.9, [0.9] * 5)}, ValueError, "beta2 has 5 values for 4 members"),
        ({"eps": []}, ValueError, "eps has 0 values"),
        ({"weight_decay": [0.1] * 3}, ValueError, "weight_decay has 3 values"),
        ({"lr": [0.1, -0.1, 0.1, 0.1]}, ValueError, "lr must be at least 0"),
        ({"lr": float("nan")}, ValueError, "lr must be at least 0"),
        ({"lr": float("inf")}, ValueError, "finite"),
        ({"betas": (1.0, 0.9)}, ValueError, "beta1 must be at least 0 and below 1"),
        ({"betas": [(0.9, 0.99)] * 4}, ValueError, r"betas must be \(beta1, beta2\)"),
        ({"lr": "0.1"}, TypeError, "lr must be a number"),
        ({"lr": True}, TypeError, "lr must be a number"),
        ({"lr": torch.ones(4, 1)}, TypeError, "lr must be a number or one for each member"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        optim.Adam(build().parameters(), **settings)
    optimizer = optim.Adam(build().parameters(), RATES)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": build().parameters(), **settings})
    with pytest.raises((TypeError, ValueError), match="must be"):
        optimizer.set_member_settings(0, **{"lr": 0.7} | settings)
    torch.testing.assert_close(optimizer.state_dict(), before)


def test_other_mistakes_change_nothing():
    with pytest.raises(ValueError, match=r"all \[n, ...\], but their first axes are \[\[1\], \[4\]\]"):
        optim.Adam(member(build(), 0).parameters(), RATES)
    ensemble = build(dtype=torch.float32)
    optimizer = optim.Adam(ensemble.parameters(), RATES)
    train(ensemble, optimizer, [1])
    lr_scheduler.LambdaLR(optimizer, lambda step: step)
    before = copy.deepcopy((optimizer.state_dict(), ensemble.state_dict()))
    with pytest.raises(IndexError, match="index 4 is out of range"):
        optimizer.set_member_settings(4, eps=0.1)
    with pytest.raises(TypeError, match="'rate'"):
        optimizer.set_member_settings(0, rate=0.1)
    with pytest.raises(ValueError, match="holds the rate at 0"):
        optimizer.set_member_settings(0, lr=0.1)
    ensemble[1].bias.grad = ensemble[1].bias.grad.to_sparse()
    with pytest.raises(ValueError, match="needs dense gradients"):
        optimizer.step()
    torch.testing.assert_close((optimizer.state_dict(), ensemble.state_dict()), before)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("lr", RATES, "set_member_settings"), ("eps", torch.ones(3), "3 values for 4"), ("eps", RATES, "set_member")],
)
def test_a_group_that_was_edited_wrongly(name, value, message):
    ensemble = build(dtype=torch.float32)
    optimizer = optim.Adam(ensemble.parameters())
    optimizer.param_groups[0][name] = value
    with pytest.raises((TypeError, ValueError), match=message):
        train(ensemble, optimizer, [1])
    assert not any(value.any() for state in optimizer.state.values() for value in state.values())


def test_a_differentiable_step_and_a_switch_that_is_text_are_refused():
    with pytest.raises(ValueError, match="cannot be differentiated"):
        optim.Adam(build().parameters(), differentiable=True)
    with pytest.raises(TypeError, match="amsgrad must be True or False"):
        optim.Adam(build().parameters(), amsgrad="False")


def test_from_gin():
    load_config([], ["Adam.lr = [0.4, 0.3, 0.2, 0.1]", "alf_lite.optim.Adam.amsgrad = True", "slow/Adam.lr = 0.01"])
    optimizer = optim.Adam(build().parameters(), eps=0.5)
    assert optimizer.member_settings(2) == {"lr": 0.2, "betas": (0.9, 0.999), "eps": 0.5, "weight_decay": 0}
    assert optimizer.param_groups[0]["amsgrad"]
    assert pickle.loads(pickle.dumps(optimizer)).member_settings(2)["lr"] == 0.2
    with gin.config_scope("slow"):
        assert optim.Adam(build().parameters()).member_settings(2)["lr"] == 0.01
    with pytest.raises(ConfigError, match="rate"):
        load_config([], ["Adam.rate = 0.1"])


def new_data(p, group, state):
    p.data = p.data * 2


def transposed_data(p, group, state):
    p.data = p.data.mT.contiguous().mT


def new_moment(p, group, state):
    state["exp_avg"] = state["exp_avg"] + 1


def new_moment_data(p, group, state):
    state["exp_avg"].data = state["exp_avg"] + 1


def other_setting(p, group, state):
    group.update(eps=0.5, weight_decay=0.3, betas=(0.5, 0.6), maximize=True)


CHANGES = {
    "data": new_data,
    "strides": transposed_data,
    "moment": new_moment,
    "moment's data": new_moment_data,
    "count": lambda p, group, state: state["step"].fill_(7),
    "no state": lambda p, group, state: state.clear(),
    "settings": other_setting,
    "fewer parameters": lambda p, group, state: group["params"].pop(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["uniform", "lr"])
@pytest.mark.parametrize("reset", [False, True])
def test_a_change_between_two_steps_is_followed(name, change, reset):
    pair = Pair(build(), **SETTINGS[name])
    pair.step()
    if reset:
        pair.reset(1)
    pair.step()
    for optimizer in (pair.optimizer, *pair.stock):
        group = optimizer.param_groups[0]
        CHANGES[change](group["params"][0], group, optimizer.state[group["params"][0]])
    pair.step()
    pair.step(strided=True)
    pair.step(skip=["1.bias"])
    pair.step()


def test_a_member_whose_moments_are_cured_by_hand_recovers():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = optim.Adam([weight], [0.1, 0.2])
    weight.grad = torch.tensor([1.0, torch.nan])
    optimizer.step()
    for tensor in (weight.data, weight.grad, optimizer.state[weight]["exp_avg"], optimizer.state[weight]["exp_avg_sq"]):
        tensor.nan_to_num_()
    optimizer.step()
    assert weight.tolist() == pytest.approx([-0.2, 0])


def test_edits_of_one_members_count_and_rate_are_followed():
    pair = Pair(build(), lr=RATES)
    pair.step()
    pair.optimizer.state[pair.ensemble[0].bias]["step"][2] = 50
    pair.stock[2].state[pair.members[2][0].bias]["step"].fill_(50)
    pair.step()
    pair.optimizer.param_groups[0]["lr_scale"][1] = 3
    pair.stock[1].param_groups[0]["lr"] = 0.3
    pair.step()
    pair.optimizer.param_groups = [dict(pair.optimizer.param_groups[0], lr_scale=2.0)]
    for stock in pair.stock:
        stock.param_groups[0]["lr"] = 0.2
    pair.step()


@pytest.mark.parametrize("name", ["uniform", "lr"])
def test_a_module_that_is_converted_between_two_steps(name):
    pair = Pair(build(), **SETTINGS[name])
    pair.step()
    for module in (pair.ensemble, *pair.members):
        module.float()
    for stock in pair.stock:
        stock.load_state_dict(stock.state_dict())  # which converts the state
    pair.step(rtol=1e-5, atol=1e-6)


def test_a_parameter_of_a_new_shape_is_refused():
    weight = nn.Parameter(torch.zeros(2, 3))
    weight.grad, optimizer = torch.ones(2, 3), optim.Adam([weight])
    optimizer.step()
    weight.data = torch.zeros(2, 300)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"now \[2, 300\] on cpu, unlike its gradient or its state"):
            optimizer.step()
        weight.grad = torch.ones(2, 300)


def test_a_step_in_inference_mode_does_not_spoil_the_next():
    pair = Pair(build(), lr=RATES)
    pair.step()
    pair.reset(0)
    pair.step()
    pair.optimizer.set_member_settings(0, lr=RATES[0])
    with torch.inference_mode():
        for optimizer in (pair.optimizer, *pair.stock):
            optimizer.step()
    pair.step()


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("name", ["uniform", "lr", "all"])
def test_under_a_grad_scaler(name, unscale):
    ensemble = build(dtype=torch.float32)
    twin, scaler = copy.deepcopy(ensemble), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer, unscaled = (optim.Adam(module.parameters(), **SETTINGS[name]) for module in (ensemble, twin))
    for step in range(5):
        overflows = step in (0, 2)
        optimizer.zero_grad()
        loss = ensemble(torch.full((2, N, 3), step / 10)).square().sum()
        scaler.scale(loss * (torch.inf if overflows else 1)).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        train(twin, unscaled, [] if overflows else [step])
        torch.testing.assert_close(flat_parameters(ensemble), flat_parameters(twin))
    torch.testing.assert_close(optimizer.state_dict(), unscaled.state_dict())


class Subclass(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [optim.Adam, Subclass])
def test_each_hook_runs_once_and_the_profiler_sees_the_step(kind):
    ensemble, calls = build(dtype=torch.float32), []
    optimizer = kind(ensemble.parameters())
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda *_, register=register: calls.append(register)):
            train(ensemble, optimizer, [1])
        assert calls.count(register) == 1
    with torch.profiler.profile(acc_events=True) as profile:
        optimizer.step()
    assert [event.name for event in profile.events()].count(f"Optimizer.step#{kind.__name__}.step") == 1
