"""Methods, properties, and the code of torch's and of users that goes through a model part by part."""

import copy
import functools
import linecache
import pickle
import sys
import threading
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils

from alf_lite import (
    call_members,
    copy_member,
    layers,
    make_parallel,
    member,
    reset_members,
    route,
    select,
    stack,
    summary,
)
from alf_lite.testing import assert_parallel_equivalent
from tests.by_member import Custom, N, distinct, randn
from tests.probes import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")


class Agent(nn.Module):
    """Has no ``forward``."""

    def __init__(self):
        super().__init__()
        self.l, self.norm, self.drop = nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout()
        self.fc, self.log_alpha = layers.FC(64, 1), nn.Parameter(torch.randn(1))

    def get_value(self, x):
        return self.fc(self.norm(self.l(x)))

    @property
    def alpha(self):
        return self.log_alpha.exp()

    @functools.cached_property
    def trunk(self):
        return self.l

    def save(self, path):
        torch.save(self.state_dict(), path)

    def save_with(self, path, x):
        with open(path, "wb") as file:
            pickle.dump(self.l.weight.detach(), file)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def load(self, path):
        self.load_state_dict(torch.load(path))

    def learn(self, x):
        for _ in range(3):
            self.zero_grad()
            self.l(x).sum().backward()
        return nn.utils.clip_grad_norm_(self.parameters(), 1e6), self.l.bias.grad[:1]


def weights(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def test_properties_are_read_like_attributes():
    ensemble = make_parallel(Agent, N)
    torch.testing.assert_close(ensemble.alpha, ensemble.log_alpha.exp())
    assert ensemble.alpha.requires_grad and ensemble.trunk is ensemble.l


def test_other_methods_can_be_reached():
    ensemble, x = make_parallel(Agent, N).eval(), torch.randn(2, N, 4)
    wanted = ensemble.get_value(x)
    torch.testing.assert_close(call_members(ensemble.get_value, [2, 0], x[:, [2, 0]]), wanted[:, [2, 0]])
    torch.testing.assert_close(route(ensemble.get_value, [2, 0], x[[0, 1], [2, 0]]), wanted[[0, 1], [2, 0]])
    assert summary(ensemble.get_value, x).rows[0][2::2] == ("[2, 3, 1]", "vmap: it has no kernel for this call")
    assert_parallel_equivalent(Agent, torch.randn(5, 4), method="get_value")


def test_members_cannot_save_themselves(tmp_path):
    ensemble, path = make_parallel(Agent, N), tmp_path / "agent.pt"
    plain = Agent()
    plain.save(path)
    stored = path.read_bytes()
    with pytest.raises(ValueError, match=r"cannot save themselves.*ensemble\.state_dict"):
        ensemble.save(path)
    assert path.read_bytes() == stored and sys.getprofile() is None
    with pytest.raises(ValueError, match="cannot save themselves"):
        ensemble.save_with(path, torch.ones(1, N))
    assert path.read_bytes() == stored
    ensemble.load(path)
    assert_equal(weights(member(ensemble, 1)), weights(plain))


def test_a_method_sees_its_own_gradients():
    members, x = distinct(Agent), randn(8, 4)
    ensemble = stack(members)
    norms, grads = ensemble.learn(x)
    torch.testing.assert_close(norms, torch.stack([plain.learn(x[:, i])[0] for i, plain in enumerate(members)]))
    assert grads.tolist() == [[8] * N] and ensemble.l.bias.grad.unique().tolist() == [8]
    with pytest.raises(ValueError, match=r"cannot use \.grad"):
        call_members(ensemble.learn, [0], x[:, :1])


@pytest.mark.parametrize("build", [Agent, lambda: layers.Sequential(nn.Linear(4, 64)), lambda: make_parallel(Agent, 2)])
def test_apply_reaches_each_members_layer_with_its_plain_shape(build):
    def initialise(part):
        if isinstance(part, nn.Linear):
            shapes.append(part.weight.shape)
            nn.init.normal_(part.weight, std=0.02)
            part.bias.data = torch.zeros(64)
            part.bias.requires_grad, part.mark = False, 7

    shapes, ensemble = [], make_parallel(build, N)
    layer = next(ensemble.children())
    nn.ModuleDict({"critics": ensemble}).apply(initialise)
    rows = layer.weight.flatten(-2).flatten(0, -2)
    assert shapes == [(64, 4)] * len(rows) and len(rows.unique(dim=0)) == len(rows)
    assert rows.std(1).tolist() == pytest.approx([0.02] * len(rows), rel=0.2)
    assert not layer.bias.any() and not layer.bias.requires_grad and layer.mark == 7


@pytest.mark.parametrize(
    "function", [parametrizations.spectral_norm, lambda part: part.register_forward_hook(print), lambda part: 1 / 0]
)
def test_apply_changes_all_or_nothing(function):
    def alter(part):
        if isinstance(part, nn.Linear):
            part.bias.data.zero_()
            function(part)

    ensemble = make_parallel(Agent, N)
    before = weights(ensemble)
    with pytest.raises((ValueError, ZeroDivisionError), match=r"belong in __init__|register hooks on|division"):
        ensemble.apply(alter)
    assert_equal(weights(ensemble), before)
    assert not ensemble.l._forward_hooks


def test_code_that_picks_norms_and_dropout_by_type():
    members = distinct(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()))
    ensemble, batches = stack(members), [randn(5, 4) for _ in range(3)]
    ensemble(randn(5, 4))
    swa_utils.update_bn(batches, ensemble)
    swa_utils.update_bn([x[:, 1] for x in batches], members[1])
    torch.testing.assert_close(weights(member(ensemble, 1)), weights(members[1]))
    for copied in (ensemble, copy.deepcopy(ensemble), pickle.loads(pickle.dumps(ensemble))):
        for part in copied.eval().modules():
            if isinstance(part, nn.Dropout):
                part.train()
        assert (copied(batches[0]) == 0).any() and not copied[1].training


def test_code_that_picks_linear_layers_by_type():
    ensemble = make_parallel(Agent, N)
    assert [part for part in ensemble.modules() if isinstance(part, nn.Linear)] == [ensemble.l]


def initialise_orthogonally(layer):
    nn.init.orthogonal_(layer.weight)


def test_an_initialiser_that_reads_the_shape_is_refused_in_such_code():
    ensemble = make_parallel(Agent, N)
    before = weights(ensemble)
    with pytest.raises(TypeError, match=r"uses orthogonal_.*model\.apply"):
        for part in ensemble.modules():
            if isinstance(part, nn.Linear):
                initialise_orthogonally(part)
    assert_equal(weights(ensemble), before)


def test_what_a_member_cannot_hand_out_is_refused():
    ensemble, found = make_parallel(Agent, N), []
    with pytest.raises(ValueError, match=r"collect them from ensemble\.parameters"):
        ensemble.apply(lambda part: found.extend(part.parameters(False)))
    with pytest.raises(ValueError, match="PerMember"):
        ensemble.configure_optimizers()
    with pytest.raises(ValueError, match="cannot be given a whole ensemble"):
        call_members(ensemble.get_value, [2, 0, 1], ensemble)


def test_a_setting_made_by_apply_survives_a_reset():
    ensemble = make_parallel(Agent, N).apply(lambda part: setattr(part, "p", 0) if hasattr(part, "p") else None)
    reset_members(ensemble, [0])
    assert member(ensemble, 0).drop.p == 0


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("part", ["l", "fc"])
@pytest.mark.parametrize(
    "function",
    [
        *(parametrizations.spectral_norm, parametrizations.weight_norm, parametrizations.orthogonal),
        *(nn.utils.weight_norm, nn.utils.spectral_norm, lambda part: prune.l1_unstructured(part, "weight", 0.5)),
    ],
)
def test_reparametrising_an_ensemble_is_refused(function, part):
    ensemble, x = make_parallel(Agent, N).eval(), torch.randn(2, N, 4)
    before, wanted = weights(ensemble), ensemble.get_value(x)
    with pytest.raises(ValueError, match="before make_parallel"):
        function(getattr(ensemble, part))
    assert list(ensemble.state_dict()) == list(before)
    assert_equal((weights(ensemble), ensemble.get_value(x)), (before, wanted))


def test_convert_sync_batchnorm_is_refused():
    parent = nn.ModuleList([make_parallel(nn.BatchNorm1d(4), N)])
    with pytest.raises(ValueError, match="before make_parallel"):
        nn.SyncBatchNorm.convert_sync_batchnorm(parent)
    assert parent[0].ensemble_shape == (N,)


def test_a_memory_format_changes_no_result():
    ensemble = make_parallel(lambda: nn.Sequential(nn.Conv2d(2, 2, 2), nn.Flatten(2), nn.Conv1d(2, 2, 2)), N)
    x = torch.randn(2, N, 2, 4, 4)
    wanted = ensemble(x)
    nn.ModuleList([ensemble]).to(torch.float64, memory_format=torch.channels_last)
    torch.testing.assert_close(ensemble(x.double()).float(), wanted)
    assert all(p.is_contiguous() for p in ensemble.parameters())


@pytest.mark.parametrize("build", [lambda: Custom(lambda m, x: m.fc(x)), lambda: layers.Sequential(layers.FC(4, 4))])
def test_a_forward_that_is_bound_on_the_ensemble(build):
    """This is what accelerate's ``prepare`` does for mixed precision."""
    ensemble, x = make_parallel(build, N), torch.randn(2, N, 4)
    wanted, function = ensemble(x), ensemble.forward.__func__
    ensemble._original_forward = ensemble.forward
    ensemble.forward = types.MethodType(lambda self, x: function(self, x).double(), ensemble)
    for got in (call_members(ensemble, [2, 0, 1], x[:, [2, 0, 1]]), select(ensemble, [2, 0, 1])(x[:, [2, 0, 1]])):
        torch.testing.assert_close(got, wanted[:, [2, 0, 1]].double())
    copy_member(ensemble, 2, 0)
    torch.testing.assert_close((member(ensemble, 0)(x[:, 2]), ensemble(x)[:, 1].float()), (wanted[:, 2], wanted[:, 1]))
    ensemble.forward = lambda x: function(ensemble, x)
    with pytest.raises(ValueError, match="forward that was set from outside"):
        call_members(ensemble, [2, 0, 1], x)


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("call", [call_members, route])
def test_a_partial_call_loses_no_step_of_another_thread(call, loops):
    def step():
        with torch.no_grad():
            ensemble.fc.bias.add_(1)
            ensemble.total.add_(1)
        steps.append(1)

    def forward(m, x):
        thread = threading.Thread(target=step)
        thread.start()
        thread.join()
        return m.fc(x) * (x.sum().item() if loops else 1)

    def build():
        module = Custom(forward)
        module.register_buffer("total", torch.zeros(()))
        nn.init.zeros_(module.fc.bias)
        return module

    steps, ensemble = [], make_parallel(build, N)
    with torch.no_grad():
        call(ensemble, [2, 0], torch.randn(2, 2, 4))
    assert ensemble.fc.bias.unique().tolist() == ensemble.total.unique().tolist() == [len(steps)]


@pytest.mark.parametrize("how", ["vmap", "loop", "child", "members"])
def test_an_interrupt_anywhere_propagates_and_leaves_the_ensemble_whole(how):
    def forward(m, x):
        m.mean, m.calls = m.mean + 1, m.calls + 1
        m.total.add_(1)
        return m.part(m.fc(x)) * (x.sum().item() if how == "loop" else 1)

    def build():
        module = Custom(forward, calls=0, part=Custom(lambda m, x: x * (x.sum().item() if how == "child" else 1)))
        module.register_buffer("mean", torch.zeros(()))
        module.register_buffer("total", torch.zeros(()))
        return module

    def interrupt_at(line):
        """Run a call with an interrupt at this line of the library's. Returns how many lines there were."""
        count = 0

        def trace(frame, event, argument):
            nonlocal count
            if "alf_lite" not in frame.f_globals.get("__name__", ""):
                return None
            count += event == "line"
            if (
                not line
                and event == "line"
                and linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip().startswith("with ")
            ):
                risky.add(count)
            if count == line and event == "line":
                raise KeyboardInterrupt
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            call_members(ensemble, [0, 1], x) if how == "members" else ensemble(x)
        finally:
            sys.settrace(previous)
        return count

    ensemble, x, risky = make_parallel(build, 2), torch.randn(2, 2, 4), set()
    interrupt_at(0)
    risky.clear()  # it gets the lines that enter and leave a context
    lines = min(interrupt_at(0), interrupt_at(0))
    for line in sorted({*range(1, lines - 20, lines // 60), *risky} & {*range(lines - 20)}):
        with pytest.raises(KeyboardInterrupt):
            interrupt_at(line)
        assert not torch._C._are_functorch_transforms_active() and not torch._C._len_torch_function_stack()
        assert torch._C._is_torch_function_enabled() and torch.is_grad_enabled()
        assert len({*ensemble.mean.tolist(), *ensemble.total.tolist(), member(ensemble, 1).calls}) == 1
        interrupt_at(0)
