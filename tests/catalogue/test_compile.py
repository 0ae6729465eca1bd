"""``torch.compile`` around an ensemble."""

import copy
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from alf_lite import layers, make_parallel, make_parallel_input, member
from tests.by_member import Custom
from tests.probes import LOOP_WARNING, assert_close, build, draw, observe, some, unless_torch_fails

pytestmark = pytest.mark.filterwarnings(LOOP_WARNING)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def check_compiled(name, batches=(5,), backend="aot_eager"):
    def check(module):
        twin, compiled = copy.deepcopy(module), torch.compile(module, fullgraph=True, backend=backend)
        for batch in batches:
            args = draw(name, module, batch)
            assert_close(observe(module, args, compiled), observe(twin, args))

    with unless_torch_fails(name, check):
        check(build(name)[0])


@pytest.mark.parametrize(
    "name",
    some(
        *("FC-norms", "Sequential-paths", "CriticNetwork-encoders", "ActorDistributionNetwork-nest", "TemporalPool"),
        *("nn.Sequential-conv", "nn.MultiheadAttention", "foreign-module_list", "foreign-hooked", "FC-ensemble"),
    ),
)
def test_compiles_as_one_graph(name):
    check_compiled(name)


@pytest.mark.parametrize("name", some("CriticNetwork", "nn.Sequential", "foreign-critic", "nn.GRU-batch_first"))
def test_compiles_on_the_tuned_kernels_as_the_batch_changes(name, tuned):
    with torch._dynamo.config.patch(recompile_limit=2):  # the second graph fits the third batch too
        check_compiled(name, batches=(5, 7, 11))


@pytest.mark.parametrize("dropout", [F.dropout, nn.Dropout(inplace=True), nn.Dropout1d(), nn.Dropout().eval()])
def test_dropout_in_foreign_code_as_the_batch_changes(dropout):
    ensemble = make_parallel(Custom(lambda self, x: self.dropout(x), dropout=dropout), 3)
    compiled = torch.compile(ensemble, fullgraph=True, backend="aot_eager")
    for batch in (50, 60):
        x = torch.ones(batch, 3, 8, 4)
        y = compiled(x)
        assert x.eq(1).all()
        if getattr(dropout, "training", True):
            assert y.unique().tolist() == [0, 2] and 0.3 < (y[:, 0] != y[:, 1]).float().mean() < 0.7
            assert torch.equal(y[..., 0], y[..., 1]) == isinstance(dropout, nn.Dropout1d)
        else:
            assert torch.equal(y, x)


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_inductor(tuned):
    check_compiled("CriticNetwork", backend="inductor")


def test_shared_input_compiles_after_an_eager_call():
    ensemble, ((observation, action),) = build("CriticNetwork")
    args = [(observation[:, 0], action)]
    wanted = observe(ensemble, args)
    ensemble.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(observe(ensemble, args), wanted)


def test_unroll_compiles_with_resets(tuned):
    ensemble, (_, state) = build("LSTMEncodingNetwork")
    args = torch.randn(3, 5, 4), state, torch.rand(3, 5) < 0.3
    compiled = torch.compile(ensemble.unroll, fullgraph=True, backend="aot_eager")
    assert_close(observe(ensemble, args, compiled), observe(ensemble, args, ensemble.unroll))


def test_code_that_needs_the_loop_compiles_in_pieces():
    ensemble, args = build("foreign-branching")
    compiled = torch.compile(ensemble, backend="aot_eager")
    assert_close(observe(ensemble, args, compiled), observe(ensemble, args))


def test_members_draw_separately_when_compiled():
    ensemble = make_parallel(torch.nn.Sequential(torch.nn.Dropout(), layers.Lambda(torch.nn.functional.dropout)), 2)
    y = torch.compile(ensemble, fullgraph=True, backend="aot_eager")(make_parallel_input(torch.ones(4000), 2))
    assert (y[:, 0] == y[:, 1]).float().mean().item() == pytest.approx(0.25**2 + 0.75**2, abs=0.04)


class Actor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

    def forward(self, x):
        return torch.distributions.Normal(self.body(x), x.exp(), validate_args=False)


class Sampler(torch.nn.Module):
    def forward(self, x):
        return torch.distributions.Normal(x, torch.ones_like(x), validate_args=False).rsample()


class Rebinding(Actor):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("last", torch.zeros(2))
        self.size = np.int64(2)  # as an environment gives it

    def forward(self, x):
        self.mean, self.last = self.mean + x.detach().mean(0), torch.ones(2)
        return self.body(x) + self.mean


@pytest.mark.parametrize("is_called_first", [False, True])
def test_a_normaliser_compiles_for_all_members_at_once(is_called_first):
    def backend(graph, inputs):
        means.add(sum(node.target == "mean" for node in graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    ensemble, args, means = make_parallel(Rebinding, 3), [torch.randn(5, 3, 4)], set()
    if is_called_first:
        ensemble(*args)
    twin, compiled = copy.deepcopy(ensemble), torch.compile(ensemble, fullgraph=True, backend=backend)
    for call in (compiled, ensemble, compiled):
        assert_close((call(*args), ensemble.state_dict()), (twin(*args), twin.state_dict()))
    assert means == {1}


class Accumulating(Rebinding):
    def forward(self, x):
        self.mean = torch.zeros(4)
        self.mean += x.detach().mean(0)
        return x + self.mean


class Masking(Rebinding):
    def forward(self, x):
        y = x.clone()
        y[..., :2] = x[:, 2:]
        y[y < 0] = 0
        return y


class Selecting(Rebinding):
    def forward(self, x):
        return torch.add(x, x[x > 0].sum(), out=torch.empty(5, 4))


class Filling(Rebinding):
    def forward(self, x):
        return x + torch.zeros(5, 4).uniform_(1, 1)


class Deleting(Rebinding):
    def forward(self, x):
        if hasattr(self, "last"):
            del self.last
            return x + 1
        return x * 2


class Tying(Rebinding):
    def forward(self, x):
        self.mean.add_(1)
        y = x + self.last.sum()
        self.mean = self.last = torch.ones(4)
        return y


class LoopedTying(Rebinding):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.RNNCell(4, 4)

    def forward(self, x):
        self.mean.add_(1)
        y = self.cell(x) + self.last.sum()
        self.last = self.mean
        return y


@pytest.mark.parametrize("kind", [Accumulating, Masking, Selecting, Filling, Deleting, Tying, LoopedTying])
@torch.no_grad()
def test_writes_compile_without_an_eager_call_first(kind):
    ensemble, x = make_parallel(kind, 2), torch.randn(5, 2, 4)
    plain, compiled = member(ensemble, 1), torch.compile(ensemble, backend="aot_eager")
    for _ in range(3):
        assert_close(compiled(x)[:, 1], plain(x[:, 1]))


def test_what_vmap_cannot_run_compiles_without_an_eager_call_first():
    ensemble, args = make_parallel(Actor(), 2), [torch.randn(5, 2, 4)]
    fullgraph = torch.__version__ >= "2.13"  # torch 2.11 cannot trace the copying of a distribution
    twin, compiled = copy.deepcopy(ensemble), torch.compile(ensemble, fullgraph=fullgraph, backend="aot_eager")
    for _ in range(2):
        assert_close(observe(ensemble, args, compiled), observe(twin, args))


def test_members_sample_separately_when_compiled():
    compiled = torch.compile(make_parallel(Sampler(), 2), fullgraph=True, backend="aot_eager")
    y = compiled(make_parallel_input(torch.zeros(4000), 2))
    torch.testing.assert_close(y.T.cov(), torch.eye(2), rtol=0, atol=0.1)


@pytest.mark.parametrize("name", ["nn.Sequential", "CriticNetwork", "foreign-critic"])
def test_eager_calls_in_between_compile_nothing(name):
    module = build(name)[0]
    compiled, args = torch.compile(module, fullgraph=True, backend="eager"), draw(name, module, 5)
    module(*args)
    compiled(*args)
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in (2, 3):
            module(*draw(name, module, batch))
            with torch.no_grad():
                module(*args)
            assert_close(compiled(*args), module(*args))
