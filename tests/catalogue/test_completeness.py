"""The catalogue leaves nothing out."""

import functools
import inspect

import pytest
from torch import nn

from alf_lite import layers, networks
from alf_lite.core.registry import STOCK_TYPES
from tests.catalogue import CASES

PUBLIC = [
    value
    for home in (layers, networks)
    for value in vars(home).values()
    if isinstance(value, type) and issubclass(value, nn.Module) and value not in (layers.Layer, networks.Network)
]


def options(cls):
    parameters = list(inspect.signature(cls.__init__).parameters)
    return ["self"] if parameters == ["self", "args", "kwargs"] else parameters  # those of nn.Module, which takes none


def missing(cases):
    """The public classes that ``cases`` never build, and the options that they leave at the default."""
    seen = set()

    def record(cls):
        original = cls.__init__
        signature = inspect.signature(original)

        @functools.wraps(original)  # so the parts that a module builds for itself go round it, as they do round gin
        def init(self, *args, **kwargs):
            if type(self) is cls:
                given = signature.bind(self, *args, **kwargs).arguments
                seen.update((cls, name) for name, value in given.items() if value != signature.parameters[name].default)
            original(self, *args, **kwargs)

        return init

    with pytest.MonkeyPatch.context() as patch:
        for cls in PUBLIC:
            patch.setattr(cls, "__init__", record(cls))
        for case in cases:
            case.build()
    return [
        f"{cls.__name__}.{name}".removesuffix(".self")
        for cls in PUBLIC
        for name in options(cls)
        if (cls, name) not in seen
    ]


def test_every_public_module_and_option_is_in_the_catalogue():
    assert missing(CASES.values()) == []


def test_a_module_or_option_that_is_left_out_is_noticed():
    kept = [case for name, case in CASES.items() if name not in ("Detach", "FC-use_torch_init")]
    assert set(missing(kept)) == {"FC.use_torch_init", "Detach"}


def test_every_stock_type_with_a_kernel_is_in_the_catalogue():
    assert set(STOCK_TYPES) - {type(case.build()) for case in CASES.values()} == set()
