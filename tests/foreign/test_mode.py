"""Code that plain vmap refuses or gets wrong, and that runs batched all the same."""

import copy
import itertools
import random
import re
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from alf_lite import LoopWarning, _torch, call_members, make_parallel, member, stack
from alf_lite.foreign import autocast
from tests.by_member import Custom, N, assert_runs, assert_same_call, distinct, path_of, randn

pytestmark = pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")


def with_steps(forward):
    module = Custom(forward, norm=nn.BatchNorm1d(4, momentum=None))
    module.register_buffer("steps", torch.zeros((), dtype=torch.int64))
    return module


def warm_up(m, x):
    m.steps += 1
    return m.fc(x) * int(m.steps) if m.steps > 1 else x[: m.steps.item() + 1]


def two_hot(m, x):
    y = m.fc(x)
    low, weight = y.argmax(1, keepdim=True), y.sigmoid()[:, :1]
    return torch.zeros(len(x), 5, dtype=x.dtype).scatter_(1, low, weight).scatter_add_(1, low + 1, 1 - weight)


def through_views(m, x):
    table = torch.ones(2, *x.shape, dtype=x.dtype)
    first, total = table[0], torch.empty(x.shape, dtype=x.dtype)
    table[0, :, 1:] *= m.fc(x)[:, :3]
    torch.add(first.detach(), x.detach(), out=total)
    return first, table, total


def channels_last(m, x):
    y = m.fc(x).view(1, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    assert y.is_contiguous(memory_format=torch.channels_last)
    return y.to(memory_format=torch.channels_last).permute(0, 2, 3, 1).view(-1)


class Clip(torch.autograd.Function):
    """A gradient that is scaled by its own norm, so that mixing members would show."""

    @staticmethod
    def forward(ctx, x, gain, limit):
        ctx.save_for_backward(x)
        ctx.gain, ctx.limit, index = gain.detach(), limit, x.argmax(0)
        ctx.mark_non_differentiable(index)
        return x.square() * gain, index

    @staticmethod
    def backward(ctx, grad, _):
        (x,) = ctx.saved_tensors
        norm = grad.norm().item() if ctx.limit == 2 else grad.norm()
        return 2 * x * ctx.gain * grad * ctx.limit / norm, (grad * x.square()).sum(0), None


def clip(x, gain, limit):
    return Clip.apply(x, gain, limit)


BATCHED = {
    "warm-up": warm_up,
    "all agree": lambda m, x: m.fc(x) if (x.abs() >= 0).all() and not m.fc(x).isnan().any() else x,
    "equal": lambda m, x: m.fc(x) * torch.equal(x, x) * (1 + torch.allclose(x, -x)),
    "cumulative norm": lambda m, x: m.norm(m.fc(x)),
    "two-hot": two_hot,
    "views of a new tensor": through_views,
    "data": lambda m, x: m.fc(x) * m.fc.bias.data.mul_(0.5),
    "channels last": channels_last,
    "classic Function": lambda m, x: clip(m.fc(x), m.fc.bias, 1),
    "classic Function that reads its gradient": lambda m, x: Clip.apply(m.fc(x), m.fc.bias, 2),
    "bilinear": lambda m, x: F.bilinear(x, m.fc(x), m.fc.weight.expand(2, 4, 4), m.fc.bias[:2]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", BATCHED)
def test_it_runs_batched(name):
    with warnings.catch_warnings():
        assert_runs("vmap", lambda: with_steps(BATCHED[name]), randn(3, 4))
    assert "apply" not in vars(Clip)


def frozen_for_a_while(m, x):
    m.fc.requires_grad_(False)
    y = m.fc(x)
    m.fc.requires_grad_(True)
    return y * m.fc(x)


class Seeded(nn.Linear):
    def forward(self, x):
        with torch.random.fork_rng():
            torch.manual_seed(3)
            return super().forward(x) + torch.randn(x.shape)


def with_gain(forward):
    """A constructor for members that differ in a helper's field."""
    gains = itertools.count(0.5)
    return lambda: Custom(forward, helper=SimpleNamespace(gain=next(gains)), counter=itertools.count(1))


UNUSUAL = {
    "frozen for a while": frozen_for_a_while,
    "own generator": lambda m, x: m.fc(x) + torch.randn(x.shape, generator=torch.Generator().manual_seed(1)),
    "is a Parameter": lambda m, x: m.fc(x) * isinstance(m.fc.weight, nn.Parameter) * m.fc.weight.is_leaf,
    "deep copy": lambda m, x: copy.deepcopy(m.fc)(x).detach() + m.fc(x),
    "iterator": lambda m, x: m.fc(x) * next(m.counter),
    "type of a value that differs": lambda m, x: m.fc(x) * isinstance(m.helper.gain, float),
    "array of a new tensor": lambda m, x: [a := (z := torch.zeros(3, 4)).numpy(), z.add_(x.detach()), x * a.sum()][2],
}


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("name", [*UNUSUAL, "seeded"])
def test_unusual_code_equals_its_members_in_whole_and_partial_calls(name, loops):
    def forward(m, x):
        return UNUSUAL[name](m, x) * (x.sum().item() if loops else 1)

    members = distinct((lambda: Seeded(4, 4)) if name == "seeded" else with_gain(forward))
    ensemble, x = stack(members), randn(3, 4)
    assert_same_call(ensemble, members, x)
    for module in (ensemble, members[2]):
        module.zero_grad()
    got, wanted = call_members(ensemble, [2, 0], x[:, :2])[:, 0], members[2](x[:, 0].requires_grad_())
    torch.testing.assert_close(got, wanted)
    if got.requires_grad:
        (got.sum() + wanted.sum()).backward()
        torch.testing.assert_close(
            [p.grad[2] for p in ensemble.parameters()], [p.grad for p in members[2].parameters()]
        )


AROUND_THE_MODE = {
    "seeds in a function": lambda m, x: m.fc(x) + [torch.manual_seed(0), torch.randn(x.shape)][1],
    "lists its attributes": lambda m, x: m.fc(x) * vars(m).get("helper").gain,
    "deletes an attribute": lambda m, x: m.fc(x) * (2 if hasattr(m, "helper") and delattr(m, "helper") is None else 3),
}


@pytest.mark.parametrize("name", AROUND_THE_MODE)
def test_code_that_no_torch_function_shows(name):
    members = distinct(with_gain(AROUND_THE_MODE[name]))
    ensemble = stack(members)
    for _ in range(2):
        assert_same_call(ensemble, members, randn(3, 4))


def test_code_that_could_seed_but_does_not_stays_batched():
    assert_runs("vmap", lambda: Custom(lambda m, x: m.fc(x) if len(x) else torch.manual_seed(0)), randn(3, 4))


def test_only_real_disagreement_loops():
    members = distinct(lambda: Custom(lambda m, x: m.fc(x) if x.sum() > 0 else -x))
    ensemble, x = stack(members), randn(3, 4).abs()
    for signs, path in (([1, 1, 1], "vmap"), ([1, -1, 1], "loop: it branches"), ([-1, -1, -1], "vmap")):
        assert_same_call(ensemble, members, x * torch.tensor(signs)[:, None])
        assert path_of(ensemble).startswith(path)


def test_a_write_into_a_tensor_from_outside_is_not_lost():
    table = torch.zeros(3, 4, dtype=torch.float64)
    x = randn(3, 4)
    make_parallel(lambda x: table.add_(x) * 1, N)(x)
    torch.testing.assert_close(table, x.sum(1))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_padded_encoder_in_eval_mode(mode, norm):
    def build():
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        return nn.TransformerEncoder(layer, 2, nn.LayerNorm(4) if norm else None).eval()

    members, x = distinct(build), randn(2, 5, 4)
    padding = torch.arange(5) >= torch.tensor([[5, 2, 3], [4, 5, 1]])[..., None]
    padding[0, 2] = torch.tensor([0, 1, 0, 0, 1])
    ensemble = stack(members)
    with mode():
        wanted = [plain(x[:, i], src_key_padding_mask=padding[:, i]) for i, plain in enumerate(members)]
        torch.testing.assert_close(ensemble(x, src_key_padding_mask=padding), torch.stack(wanted, 1))
    assert path_of(ensemble) == "vmap"


class Head:
    """Keeps the last distribution, as the policies of Stable-Baselines3 do."""

    distribution = None

    def given(self, mean):
        self.distribution = D.Normal(mean, 1.0)
        return self


def test_a_distribution_in_an_attribute():
    def build():
        return Custom(lambda m, x: m.head.given(m.fc(x)).distribution.log_prob(x), head=Head())

    x = randn(3, 4)
    ensemble = assert_runs("vmap", build, x)
    torch.testing.assert_close(member(ensemble, 1).head.distribution.mean, ensemble.fc(x)[:, 1])


def counting(m, x):
    m.calls += 1
    m.fc.bias.data.add_(1)
    return m.fc(x) * m.fc(x).sum().item() * m.calls


def test_only_the_child_that_has_to_loops():
    def build():
        inner = Custom(lambda m, x: m.gate(m.fc(x)) + m.gate(x), gate=Custom(counting, calls=0))
        return Custom(lambda m, x: m.fc(m.inner(x)) * m.inner.gate.calls, inner=inner)

    members = distinct(build)
    ensemble = stack(members)
    with pytest.warns(LoopWarning, match=r"^Custom\.inner\.gate \(Custom\) runs one .* it reads the values") as caught:
        for _ in range(2):
            assert_same_call(ensemble, members, randn(3, 4))
    assert len(caught) == 1 and Path(caught[0].filename).parent.name == "tests"
    ways = [node._record.runs.way.value for node in (ensemble, ensemble.inner, ensemble.inner.gate)]
    assert ways == ["vmap", "vmap", "loop"]


def test_a_child_that_wrote_into_its_input_before_it_failed_is_not_run_on_that():
    def build():
        return Custom(lambda m, x: m.part(y := m.fc(x)) + y, part=Custom(lambda m, x: x.add_(1) * x.sum().item()))

    assert_runs("loop", build, randn(3, 4))


def test_attributes_may_differ_at_no_cost_unless_they_are_read():
    def forward(m, x, read):
        return (
            m.drop(m.fc(x))
            * m.config.scale
            * {"gamma": lambda: m.gamma, "name": lambda: len(m.config.name)}.get(read, lambda: 1)()
        )

    members = distinct(lambda: Custom(forward, drop=nn.Dropout(0.0)))
    for i, plain in enumerate(members):
        plain.gamma, plain.config = i / 2, SimpleNamespace(scale=2.0, name="x" * i)
    ensemble = stack(members)
    for read, path in (("", "vmap"), ("gamma", "loop: it reads the attribute 'gamma'"), ("name", "loop"), ("", "vmap")):
        assert_same_call(ensemble, members, randn(3, 4), read)
        assert path_of(ensemble).startswith(path)


@pytest.mark.parametrize(
    "wrap", [nn.Sequential, lambda *steps: Custom(lambda m, x: m.net(x), net=nn.Sequential(*steps))]
)
def test_members_may_differ_in_a_dropout_rate(wrap):
    ensemble = stack([wrap(nn.Linear(4, 4), nn.Dropout(p), nn.Tanh()) for p in (0.0, 1.0, 0.5)])
    dropped = (ensemble(torch.randn(500, N, 4)) == 0).float().mean((0, 2))
    assert dropped.tolist() == pytest.approx([0, 1, 0.5], abs=0.05)


def test_an_error_that_the_code_catches_is_not_taken_for_its_own():
    def forward(m, x):
        try:
            return m.fc(x) * m.fc(x).sum().item()
        except Exception:
            return x

    assert_runs("loop", lambda: Custom(forward), randn(3, 4))


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw", [random.random, lambda: np.random.rand(), lambda: np.random.randn(), lambda: GENERATOR.random()]
)
def test_random_numbers_in_a_later_branch(draw):
    ensemble = make_parallel(Custom(lambda m, x, k: x + (m.draw() if k else 0.0), draw=draw), N)
    for k in (0, 0, 1, 1):
        assert len(ensemble(torch.zeros(1, N, 1), k).unique()) == (N if k else 1)


def test_another_threads_random_numbers_do_not_repeat():
    seen = []

    def draw():
        seen.append((torch.rand(()).item(), random.random(), np.random.rand()))

    def forward(m, x):
        thread = threading.Thread(target=draw)
        thread.start()
        thread.join()
        return m.fc(x)

    make_parallel(Custom(forward), N)(torch.ones(2, N, 4))
    draw()
    assert all(len(set(column)) == len(seen) for column in zip(*seen, strict=True))


@pytest.mark.parametrize("call", ["whole", "members"])
@pytest.mark.parametrize("loops", [False, True])
def test_a_gradient_flows_through_a_buffer_that_is_written_in_place(loops, call):
    from_members = call == "members"

    def forward(m, x):
        m.total.add_(m.fc(x).sum(0))
        return m.total * (1 + 0 * x.sum().item() if loops else 1)

    def build():
        module = Custom(forward)
        module.register_buffer("total", torch.zeros(4))
        return module

    members, x = distinct(build), randn(3, 4)
    ensemble = stack(members)
    run = (lambda x: call_members(ensemble, range(N), x)) if from_members else ensemble
    run(x), members[1](x[:, 1])
    run(x).sum().backward(), members[1](x[:, 1]).sum().backward()
    torch.testing.assert_close(ensemble.fc.weight.grad[1], members[1].fc.weight.grad)


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
@pytest.mark.parametrize(
    "act", [lambda: nn.ReLU(True), lambda: nn.Sequential(nn.ELU(inplace=True)), lambda: Custom(relu_)]
)
def test_a_hook_does_not_change_what_a_layer_does_in_place(act, register):
    members = distinct(lambda: Custom(lambda m, x: m.act(y := m.fc(x)) + y, act=act()))
    ensemble, seen = stack(members), []
    getattr(ensemble.act, register)(lambda module, args, *_: seen.append(args[0].shape))
    assert_same_call(ensemble, members, randn(2, 4))
    assert seen == [(2, N, 4)]


def relu_(m, x):
    return x.relu_()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="needs a later torch")
def test_a_function_of_torch_that_asks_for_requires_grad():
    members = distinct(lambda: nn.LinearCrossEntropyLoss(5, 4, options=nn.LinearCrossEntropyOptions()))
    ensemble = stack(members)
    assert_same_call(ensemble, members, randn(6, 5), torch.randint(4, (6, N)))
    assert all(p.grad.any() for p in ensemble.parameters())


@pytest.mark.parametrize("batch", [2, N])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_ctc_loss_gets_members_after_its_batch(reduction, batch):
    loss, scores = nn.CTCLoss(reduction=reduction), torch.randn(7, batch, N, 5).log_softmax(-1)
    rest = torch.randint(1, 5, (batch, N, 3)), torch.full((batch, N), 7), torch.randint(1, 4, (batch, N))
    wanted = [loss(scores[:, :, i], *[x[:, i] for x in rest]) for i in range(N)]
    torch.testing.assert_close(make_parallel(loss, N)(scores, *rest), torch.stack(wanted, -1))


AUTOCAST = {
    "softmax": lambda x: x.softmax(-1),
    "F.softmax": lambda x: F.softmax(x, -1),
    "log_softmax": lambda x: torch.log_softmax(x, -1),
    "softmin": lambda x: F.softmin(x, -1),
    "softmax in half": lambda x: x.softmax(-1, dtype=torch.float16),
    "rms_norm": lambda x: F.rms_norm(x, (4,)),
    "group_norm": lambda x: F.group_norm(x, 2),
    "cdist": lambda x: torch.cdist(x, x),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x),
    "normalize": F.normalize,
    "mse_loss": lambda x: F.mse_loss(x, x),
    "sum": lambda x: x.sum(0),
    "power": lambda x: x**2,
    "addmm": lambda x: torch.addmm(x.float(), x.float(), x.float()),
    "addcmul": lambda x: torch.addcmul(x, x, x),
    "tanh": lambda x: x.tanh() + 1,
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", AUTOCAST)
def test_autocast_gives_the_plain_dtype(name, device):
    """Tensors without data let CUDA's autocast run on any machine."""
    ensemble = make_parallel(AUTOCAST[name], N)
    with FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.empty(4, N, 4, dtype=torch.get_autocast_dtype(device), device=device)
        torch.set_autocast_enabled(device, True)
        try:
            got, wanted = ensemble(x), AUTOCAST[name](torch.empty(4, 4, dtype=x.dtype, device=device))
        finally:
            torch.set_autocast_enabled(device, False)
    assert (got.dtype, path_of(ensemble)) == (wanted.dtype, "vmap")


@pytest.mark.parametrize(
    ("part", "call"),
    [
        (lambda: nn.GroupNorm(2, 4), lambda part, x: part(x)),
        (lambda: nn.BatchNorm1d(4), lambda part, x: part(x)),
        (lambda: nn.InstanceNorm1d(4, affine=True), lambda part, x: part(x)),
        (lambda: nn.MultiheadAttention(4, 2), lambda part, x: part(x, x, x)[0]),
    ],
)
def test_float32_weights_do_not_raise_the_dtype_under_autocast(part, call):
    if isinstance(part(), nn.MultiheadAttention) and _torch.redispatch is None:
        pytest.skip("torch 2.11 hides the operators inside its Python functions")
    ensemble = make_parallel(lambda: Custom(lambda m, x: call(m.part, m.fc(x)), part=part()), N)
    x = torch.randn(3, N, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(ensemble(x)[:, 1], member(ensemble, 1)(x[:, 1]), atol=0.05, rtol=0.05)
    assert path_of(ensemble).startswith("vmap")


@pytest.mark.parametrize(("macro", "ours"), [("LOWER_PRECISION_FP", autocast.LOWERED), ("PROMOTE", autocast.WIDEST)])
def test_the_autocast_lists_are_torchs(macro, ours):
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text(encoding="utf-8")
    names = re.findall(r"_\(([a-z]\w+)", header.split(f"#define AT_FORALL_{macro}(_)")[1].split("\n\n")[0])
    assert names and set(names) <= ours


def test_an_unregistered_container_of_registered_parts():
    """TorchRL's actors keep one."""

    def build():
        module = Custom(lambda m, x: m.both(x), other=nn.Linear(4, 2))
        vars(module)["both"] = nn.Sequential(module.fc, module.other)
        return module

    x = randn(3, 4)
    ensemble = assert_runs("vmap", build, x)
    for got in (member(ensemble, 1)(x[:, 1]), call_members(ensemble, [1], x[:, [1]])[:, 0]):
        torch.testing.assert_close(got, ensemble(x)[:, 1])
