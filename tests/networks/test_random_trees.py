"""Random trees of containers, our layers, stock layers and functions equal their members."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from alf_lite import TensorSpec, layers, make_parallel, make_parallel_input, member, networks, stack
from tests.by_member import Custom, assert_same_call, distinct

SPEC = TensorSpec((4,))


def gate(x):
    return x.tanh() if x.sum() > 0 else -x


def hooked(part):
    part.register_forward_hook(lambda module, args, y: y.flip(1))
    return part


# Each builds something that maps [B, 4] to [B, 4].
LEAVES = {
    "FC": lambda: layers.FC(4, 4),
    "FC relu ln": lambda: layers.FC(4, 4, torch.relu_, use_ln=True),
    "FC bn": lambda: layers.FC(4, 4, F.silu, use_bn=True),
    "FC softmax": lambda: layers.FC(4, 4, nn.Softmax(1), use_bias=False),
    "FC PReLU": lambda: layers.FC(4, 4, nn.PReLU(4)),
    "Conv2D": lambda: layers.Sequential(layers.Reshape(1, 2, 2), layers.Conv2D(1, 4, 2, F.elu), nn.Flatten()),
    "Transpose": lambda: layers.Sequential(layers.Reshape(2, 2), layers.Transpose(), layers.Reshape(4)),
    "Scale": lambda: layers.Scale(-0.5),
    "ScaleGradient": lambda: layers.ScaleGradient(2.0),
    "Identity": layers.Identity,
    "nn.Identity": nn.Identity,
    "Linear": lambda: nn.Linear(4, 4),
    "LayerNorm": lambda: nn.LayerNorm(4),
    "BatchNorm": lambda: nn.BatchNorm1d(4, momentum=None),
    "GroupNorm": lambda: nn.GroupNorm(1, 4),
    "ReLU_": lambda: nn.ReLU(inplace=True),
    "LeakyReLU_": lambda: nn.LeakyReLU(0.5, inplace=True),
    "Tanh": nn.Tanh,
    "Softmax": lambda: nn.Softmax(0),
    "GRUCell": lambda: nn.GRUCell(4, 4),
    "Conv1d": lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 2, 3, padding=1), nn.Flatten()),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    "sin": lambda: layers.Lambda(torch.sin),
    "mul_": lambda: layers.Lambda(lambda x: x.mul_(0.5)),
    "view": lambda: layers.Lambda(lambda x: x.contiguous().view(-1).roll(1).view(x.shape)),
    "centre": lambda: layers.Lambda(lambda x: x - x.mean(1, keepdim=True)),
    "gate": lambda: layers.Lambda(gate),
}


def protected(part):
    """In plain torch code, an in-place step would spoil the backward pass of the one before it."""
    return nn.Sequential(layers.Scale(1.0), part)


def by_hand(m, x):
    return m.fc(torch.cat([part(x.clone())[:, :2] for part in m.parts], 1))


# Each makes the same kind of thing from two of them.
CONTAINERS = {
    "Sequential": layers.Sequential,
    "nn.Sequential": lambda a, b: nn.Sequential(protected(a), protected(b)),
    "skip": lambda a, b: layers.Sequential(a=a, b=b, c=(("input", "a", "b"), layers.AddN())),
    "Branch": lambda a, b: layers.Sequential(layers.Branch(y=a, x=b), layers.NestConcat(), layers.FC(8, 4)),
    "product": lambda a, b: layers.Sequential(layers.Branch(a, b), lambda pair: pair[0] * pair[1].tanh()),
    "tied": lambda a, b: layers.Sequential(a, b, a),
    "hand-written": lambda a, b: Custom(by_hand, parts=nn.ModuleList([a, b])),
    "hooked": lambda a, b: hooked(layers.Sequential(a, b)),
    "heads": lambda a, b: layers.Sequential(a, layers.Replicate(2), make_parallel(b, 2), layers.Sum(0)),
    "network": lambda a, b: Custom(lambda m, x: m.net(x)[0], net=networks.Sequential(a, networks.Residue(b, SPEC))),
}
TREES = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda trees: st.tuples(st.sampled_from(list(CONTAINERS)), trees, trees),
    max_leaves=8,
)


def build(tree):
    return LEAVES[tree]() if isinstance(tree, str) else CONTAINERS[tree[0]](*map(build, tree[1:]))


@pytest.mark.filterwarnings("ignore::alf_lite.LoopWarning")
@settings(max_examples=120, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(TREES, st.sampled_from([1, 2, 4]), st.sampled_from([3, 4]), st.booleans(), st.booleans(), st.booleans())
def test_ensemble_equals_its_members(tree, n, batch, shared, training, drawn):
    torch.manual_seed(0)
    if drawn:
        ensemble = make_parallel(build(tree).double(), n)
        members = [member(ensemble, i) for i in range(n)]
    else:
        members = distinct(lambda: build(tree), n)
        ensemble = stack(members)
    for module in (ensemble, *members):
        module.train(training)
    x = torch.randn(batch, n, 4, dtype=torch.float64)
    assert_same_call(ensemble, members, make_parallel_input(x[:, 0], n) if shared else x)
