"""Foreign code that writes into itself, and the choice between vmap and the loop."""

import random
import subprocess
import sys
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from alf_lite import LoopWarning, make_parallel, make_parallel_input, member, stack
from alf_lite.testing import assert_parallel_equivalent
from tests.by_member import Custom, N, assert_runs, assert_same_call, distinct, path_of, randn

pytestmark = pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")


def stateful(update, loops=False):
    def forward(m, x):
        kept = update(m, x.detach().mean(0))
        if loops:  # after the update, so that there is something to undo
            x = x * m.fc(x).max().item()
        return m.fc(x) + (m.total if kept is None else kept)

    attributes = {"loose": torch.zeros(4), "count": 0, "log": [], "recent": deque(maxlen=2), "last": None}
    helpers = {"tables": {"rows": [], "sum": torch.zeros(4)}, "helper": SimpleNamespace(mean=0.0)}
    module = Custom(forward, **attributes, **helpers)
    module.register_buffer("total", torch.zeros(4))
    module.register_buffer("late", None)
    return module


def write_buffer(m, mean):
    m.total.add_(mean)


def rebind_buffer(m, mean):
    m.total = m.total + mean


def rebind_data(m, mean):
    m.total.data = m.total + mean


def write_weight(m, mean):
    with torch.no_grad():
        m.fc.weight.clamp_(-0.1, 0.1)


def write_weight_data(m, mean):
    m.fc.weight.data.mul_(0.5)


def toggle_buffer(m, mean):
    m.late = mean if m.late is None else None


def set_tensor(m, mean):
    m.loose = m.loose + mean
    return m.loose


def remember(m, mean):
    last, m.last = m.last, mean
    return last


def count(m, mean):
    m.count += 1
    return m.count


def append(m, mean):
    m.log.append(mean)
    m.recent.append(mean)
    return sum(m.log) + sum(m.recent)


def append_deep(m, mean):
    m.tables["rows"].append(mean)
    return sum(m.tables["rows"])


def write_table(m, mean):
    return m.tables["sum"].add_(mean).clone()


def update_helper(m, mean):
    m.helper.mean = m.helper.mean + mean
    return m.helper.mean


@pytest.mark.parametrize("update", [write_buffer, write_weight])
def test_writes_in_place_stay_batched(update):
    assert_runs("vmap", lambda: stateful(update), randn(3, 4))


def install_hook(m, mean):
    if m.count < 2:
        m.count += 1
        m.fc.register_forward_hook(lambda module, args, y: y * mean)


KEEPERS = [rebind_buffer, rebind_data, write_weight_data, toggle_buffer, set_tensor, remember, count, append]
KEEPERS += [append_deep, write_table, update_helper, install_hook]


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("update", [write_buffer, write_weight, *KEEPERS])
def test_each_member_keeps_what_it_writes(update, loops):
    path = "loop" if loops or update is install_hook else "vmap"
    ensemble = assert_runs(path, lambda: stateful(update, loops), randn(3, 4))
    assert_same_call(ensemble, [member(ensemble, i) for i in range(N)], randn(3, 4))


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("update", [write_buffer, *KEEPERS])
def test_ensemble_of_ensembles_keeps_what_it_writes(update, loops):
    members = [distinct(lambda: stateful(update, loops), 2) for _ in range(N)]
    ensemble, x = stack([stack(row) for row in members]), randn(3, 2, 4)
    for _ in range(3):
        wanted = [torch.stack([plain(x[:, i, j]) for j, plain in enumerate(members[i])], 1) for i in range(N)]
        torch.testing.assert_close(ensemble(x), torch.stack(wanted, 1))


def tie_new_buffers(m, mean):
    m.total.add_(1)
    kept = m.late + 0 if m.late is not None else mean
    m.total = m.late = mean * 2
    return kept


def tie_to_old_buffer(m, mean):
    m.total.add_(mean)
    kept = m.late + 0 if m.late is not None else mean
    m.late = m.total
    return kept


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("update", [tie_new_buffers, tie_to_old_buffer])
def test_two_names_for_one_buffer_stay_one_tensor(update, is_shared, loops):
    x = make_parallel_input(randn(3, 4)[:, 0], N) if is_shared else randn(3, 4)
    assert_runs("loop" if loops else "vmap", lambda: stateful(update, loops), x)


@pytest.mark.parametrize("batch_size", [[], [4]])
def test_a_tensor_dict_in_an_attribute(batch_size):
    def forward(m, x):
        m.state["h"] = m.state["h"] + x.detach().mean(0)
        return m.fc(x) + m.state["h"]

    kind = pytest.importorskip("tensordict").TensorDict
    assert_runs("vmap", lambda: Custom(forward, state=kind({"h": torch.randn(4).double()}, batch_size)), randn(3, 4))


def read_value(m, mean):
    return mean.max().item()


def in_a_checkpoint(m, mean):
    return checkpoint(lambda h: m.fc(h).tanh(), mean, use_reentrant=False)


@pytest.mark.parametrize("update", [*KEEPERS, read_value, in_a_checkpoint])
def test_a_branch_that_is_first_taken_later(update):
    def sometimes(m, mean):
        write_buffer(m, mean)
        return update(m, mean) if len(m.switch) else None

    members, x = distinct(lambda: stateful(sometimes)), randn(3, 4)
    ensemble = stack(members)
    later = "loop" if update in (install_hook, read_value, in_a_checkpoint) else "vmap"
    for switch, path in (((), "vmap"), ((), "vmap"), ((1,), later), ((1,), later)):
        for module in (ensemble, *members):
            module.switch = switch
        assert_same_call(ensemble, members, x)
        assert path_of(ensemble).startswith(path)


@pytest.mark.parametrize(("update", "settled"), [(count, False), (append, True), (update_helper, False)])
def test_torch_compile_loses_no_state(update, settled):
    torch.compiler.reset()
    members, x = distinct(lambda: stateful(update)), randn(3, 4)
    ensemble = stack(members)
    compiled = torch.compile(ensemble, backend="eager")
    for call in (ensemble if settled else compiled, compiled, ensemble):
        torch.testing.assert_close(call(x), torch.stack([plain(x[:, i]) for i, plain in enumerate(members)], 1))


def test_forward_that_adds_weights_is_an_error():
    def forward(m, x):
        m.head = nn.Linear(4, 1)
        return m.head(x)

    with pytest.raises(ValueError, match=r"'head'.*__init__"):
        make_parallel(Custom(forward), 2)(torch.ones(1, 2, 4))


def test_the_warning_gives_the_reason_and_points_at_the_caller():
    ensemble = make_parallel(stateful(read_value), 2)
    with pytest.warns(LoopWarning, match="Custom runs one member at a time, because it reads the values") as caught:
        ensemble(torch.randn(1, 2, 4))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("branch", [False, True])
def test_a_failed_attempt_leaves_no_trace(branch):
    def forward(m, x):
        y = m.norm(m.fc(x)) * torch.rand_like(x)
        return y * y.max().item() * random.random() if branch else y

    ensemble, x = make_parallel(Custom(forward, norm=nn.BatchNorm1d(4)), N), torch.randn(5, N, 4)
    results = []
    for calls in (1, 2):
        torch.manual_seed(1)
        random.seed(1)
        results.append((ensemble(x), torch.get_rng_state(), random.random()))
        assert ensemble.norm.num_batches_tracked.tolist() == [calls] * N
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert all(p.grad is None for p in ensemble.parameters())


@pytest.mark.parametrize("settled", [False, True])
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("full"), MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_out_of_memory_is_no_reason_to_loop(error, settled):
    failures = []

    def forward(m, x):
        if failures:
            raise failures.pop()
        return m.fc(x)

    ensemble, x = make_parallel(Custom(forward), N), torch.ones(2, N, 4)
    if settled:
        ensemble(x)
    failures.append(error)
    with pytest.raises(type(error)):
        ensemble(x)
    ensemble(x)
    assert path_of(ensemble) == "vmap"


@pytest.mark.parametrize("settled", [False, True])
def test_a_bug_in_the_module_is_no_reason_to_loop(settled):
    ensemble = make_parallel(nn.Sequential(Custom(lambda m, x: m.fc(x))), N)
    if settled:
        ensemble(torch.ones(2, N, 4))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        ensemble(torch.ones(2, N, 5))
    assert caught.value.__notes__ == ["raised in Sequential.0 (Custom)"]
    ensemble(torch.ones(2, N, 4))
    assert path_of(ensemble[0]) == "vmap"


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_inside(reentrant):
    def build():
        return Custom(lambda m, x: checkpoint(lambda h: m.fc(h).tanh(), x, use_reentrant=reentrant))

    assert_runs("loop", build, randn(3, 4))
    members = distinct(build)
    ensemble = stack(members).requires_grad_(False)
    ensemble(randn(3, 4))
    assert_same_call(ensemble.requires_grad_(), members, randn(3, 4))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("last", [lambda y: y, lambda y: y * y.max().item()])
def test_checkpoint_outside(reentrant, last):
    ensemble = make_parallel(Custom(lambda m, x: last(m.drop(m.fc(x)).tanh()), drop=nn.Dropout()), N)
    x, results = torch.randn(3, N, 4, requires_grad=True), []
    for call in (lambda: checkpoint(ensemble, x, use_reentrant=reentrant), lambda: ensemble(x)):
        torch.manual_seed(1)
        ensemble.zero_grad()
        call().sum().backward()
        results.append(ensemble.fc.weight.grad)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize(("update", "path"), [(write_buffer, "vmap"), (count, "vmap"), (read_value, "loop")])
def test_without_gradients_and_then_with(mode, update, path):
    members, x = distinct(lambda: stateful(update)), randn(3, 4)
    ensemble = stack(members)
    with mode():
        torch.testing.assert_close(ensemble(x), torch.stack([plain(x[:, i]) for i, plain in enumerate(members)], 1))
        assert path_of(ensemble).startswith(path)
        made_inside = make_parallel(stateful(update).double(), N)
        torch.testing.assert_close(member(made_inside, 1)(x[:, 1]), made_inside(x)[:, 1])
        assert path_of(made_inside).startswith(path)
    assert_same_call(ensemble, members, x)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.fc(x),
        lambda m, x: x @ m.fc.weight,
        lambda m, x: torch.einsum("bi,oi->bo", x, m.fc.weight),
        lambda m, x: torch.addmm(m.fc.bias, x, m.fc.weight),
        lambda m, x: m.norm(m.fc(x)),
        lambda m, x: m.conv(x[:, :, None]),
        lambda m, x: m.cell(x),
        lambda m, x: nn.functional.mse_loss(m.fc(x), m.fc(-x), reduction="none"),
        lambda m, x: m.fc(x) * x.max().item(),
    ],
)
def test_autocast(forward, shared):
    parts = {"norm": nn.LayerNorm(4), "conv": nn.Conv1d(4, 2, 1), "cell": nn.GRUCell(4, 2)}
    ensemble = make_parallel(Custom(forward, **parts), N)
    x = make_parallel_input(torch.randn(5, 4), N) if shared else torch.randn(5, N, 4)
    with torch.autocast("cpu", torch.bfloat16):
        y, wanted = ensemble(x), member(ensemble, 1)(x[:, 1])
    torch.testing.assert_close(y[:, 1], wanted, rtol=0.03, atol=0.03)
    y.sum().backward()
    assert {p.grad.dtype for p in ensemble.parameters() if p.grad is not None} == {torch.float32}


@pytest.mark.parametrize("scale", [lambda y: 1, lambda y: y.max().item()])
def test_gradient_of_a_gradient(scale):
    def penalty(module, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(module(x).sum(), x, create_graph=True)[0].square().sum()

    members, x = distinct(lambda: Custom(lambda m, x: m.fc(x).tanh() * scale(x))), randn(3, 4)
    ensemble = stack(members)
    penalty(ensemble, x).backward()
    for i, plain in enumerate(members):
        penalty(plain, x[:, i]).backward()
        torch.testing.assert_close(ensemble.fc.weight.grad[i], plain.fc.weight.grad)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


reverse = Reverse.apply  # by this name it cannot be batched


def input_gradient(m, x):
    return torch.autograd.grad(m.fc(x).tanh().sum(), x, create_graph=True)[0]


def tensor_hook(m, x):
    y = m.fc(x)
    if y.requires_grad:
        y.register_hook(lambda grad: grad / grad.norm())
    return y


def only_in_training(m, x):
    y = m.fc(x)
    return 2 * y if y.requires_grad else y


@pytest.mark.parametrize("forward", [lambda m, x: reverse(m.fc(x)), input_gradient, tensor_hook])
def test_code_that_works_with_autograd(forward):
    assert_runs("loop", lambda: Custom(forward), randn(3, 4))


def test_code_that_asks_for_requires_grad():
    members = distinct(lambda: Custom(only_in_training))
    assert_same_call(stack(members), members, randn(3, 4))


class PartlyFrozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.offset = nn.Linear(4, 5), nn.Parameter(torch.zeros(5))

    def forward(self, x):
        with torch.no_grad():
            y = self.frozen(x)
        y += self.offset
        return y


@pytest.mark.filterwarnings("error")
def test_a_result_from_no_grad_can_be_written_into():
    assert_parallel_equivalent(PartlyFrozen(), torch.randn(6, 4))


@pytest.mark.parametrize("path", ["vmap", "loop"])
def test_a_second_name_for_a_buffer_follows_it(path):
    def forward(m, x):
        if m.alias is None:
            m.alias = m.total
        m.total.add_(x.detach().mean(0))
        return m.fc(x) + m.alias * (x.sum().item() if path == "loop" else 1)

    def build():
        module = Custom(forward)
        module.alias = None
        module.register_buffer("total", torch.zeros(4))
        return module

    members = distinct(build)
    ensemble = stack(members)
    for _ in range(3):
        assert_same_call(ensemble, members, randn(3, 4))
    assert path_of(ensemble).startswith(path)


def test_importing_numpys_generators_during_a_call_is_no_draw():
    program = """
import torch, warnings, alf_lite
class Lazy(torch.nn.Module):
    def forward(self, x):
        import numpy.random  # as compiling a kernel does
        return x + 1
warnings.simplefilter("error", alf_lite.LoopWarning)
print(alf_lite.make_parallel(Lazy, 2)(torch.zeros(1, 2)).tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[[1.0, 1.0]]\n"
