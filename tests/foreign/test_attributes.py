"""A module's constants and other attributes, through ``make_parallel``, ``member``, copying and export."""

import copy
import pickle

import pytest
import torch
from torch import nn

from alf_lite import BoundedTensorSpec, TensorSpec, make_parallel, member, networks, stack
from tests.probes import assert_close, assert_equal


class Spectrum(nn.Module):
    """An audio front end, with one constant as a buffer and one as a bare attribute."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(8), persistent=False)
        self.filter_bank = torch.linspace(0, 1, 15).view(5, 3)
        self.out = nn.Linear(3, 2)

    def forward(self, x):
        power = torch.fft.rfft(x.unfold(1, 8, 4) * self.window).abs()
        return self.out(power @ self.filter_bank)


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.gain, self.key, self.columns = 2.5, "high", [3, 0]
        self.table = {"low": torch.tensor([1.0, 2.0]), "high": torch.tensor([10.0, 20.0])}
        self.offset = torch.jit.Attribute(0.5, float)

    def forward(self, x):
        return self.fc(x)[:, self.columns] * self.gain * self.table[self.key] + self.offset.value


def actor():
    return networks.ActorNetwork(TensorSpec((16,)), BoundedTensorSpec((2,), minimum=[2, -9], maximum=[3, -7]))


@pytest.mark.parametrize("build", [Spectrum, actor])
def test_constants_follow_to_and_are_not_saved(build):
    plain = build()
    ensemble, x = make_parallel(plain, 3), torch.randn(5, 3, 16)
    assert (
        list(ensemble.state_dict()) == list(dict(ensemble.named_parameters())) == list(dict(plain.named_parameters()))
    )
    assert len(list(ensemble.buffers())) == 2
    first = (lambda y: y[0]) if build is actor else (lambda y: y)
    wanted = first(ensemble(x))
    assert_close(first(ensemble.double()(x.double())), wanted.double())
    assert_close(first(member(ensemble, 1)(x[:, 1].double())), wanted[:, 1].double())
    assert first(ensemble.to("meta")(x.to("meta", torch.float64))).shape == wanted.shape
    assert all(constant.is_meta and constant.dtype == torch.float64 for constant in ensemble.buffers())


ROUTES = {
    "make_parallel": lambda ensemble: ensemble,
    "member": lambda ensemble: member(ensemble, 1),
    "stack": lambda ensemble: stack([member(ensemble, i) for i in range(3)]),
    "deepcopy": copy.deepcopy,
    "pickle": lambda ensemble: pickle.loads(pickle.dumps(ensemble)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_attributes_survive(route):
    plain = Configured()
    result = ROUTES[route](make_parallel(plain, 3))
    assert (result.gain, result.key, result.columns) == (2.5, "high", [3, 0])
    assert isinstance(result.offset, torch.jit.Attribute) and result.offset == (0.5, float)
    assert_equal(result.table, plain.table)
    result.columns.append(1)
    result.table["low"].zero_()
    assert plain.columns == [3, 0] and plain.table["low"].tolist() == [1, 2]


CONVERSIONS = {
    "eager": lambda ensemble, x: ensemble,
    "compile": lambda ensemble, x: torch.compile(ensemble, fullgraph=True, backend="aot_eager"),
    "export": lambda ensemble, x: torch.export.export(ensemble, (x,)).module(),
    "trace": lambda ensemble, x: torch.jit.trace(ensemble, (x,)),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", CONVERSIONS)
@pytest.mark.parametrize("build, size", [(Configured, 4), (Spectrum, 16)])
def test_attributes_and_constants_reach_the_program(build, size, convert):
    if convert == "trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch no longer has torch.jit.trace")
    torch.compiler.reset()  # or the shapes of an earlier test would make these dynamic
    members, x = [build() for _ in range(3)], torch.randn(5, 3, size)
    program = CONVERSIONS[convert](stack(members), torch.randn_like(x))
    assert_close(program(x), torch.stack([plain(x[:, i]) for i, plain in enumerate(members)], 1))
