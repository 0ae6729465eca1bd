import pickle
from collections import OrderedDict, defaultdict, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
import torch
from gymnasium import spaces

from alf_lite import BoundedTensorSpec, InputError, TensorSpec, make_parallel_input, make_parallel_spec, nest
from alf_lite.specs import from_gym_space

Step = namedtuple("Step", "reward action")
MAPPINGS = [dict, OrderedDict, lambda items: defaultdict(list, items), lambda items: MappingProxyType(dict(items))]


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_mappings_and_namedtuples_flatten_by_sorted_name(mapping):
    value = mapping([("b", [1, (2, None)]), ("a", Step(reward=3, action="go"))])
    assert nest.flatten(value) == ["go", 3, 1, 2, None]
    packed = nest.pack_sequence_as(value, range(5))
    assert type(packed) is type(value)
    assert list(packed.items()) == [("b", [2, (3, 4)]), ("a", Step(reward=1, action=0))]
    assert nest.flatten(value) == ["go", 3, 1, 2, None]


def test_what_is_a_leaf():
    assert all(map(nest.is_nested, [(), [], {}, Step(1, 2)]))
    assert not any(map(nest.is_nested, [None, "text", {1}, torch.ones(2), np.ones(2), TensorSpec((2,))]))
    assert nest.flatten([(), {}, []]) == []


def test_map_structure_pairs_leaves_by_key():
    assert nest.map_structure(pow, {"a": 2, "b": [3]}, OrderedDict(b=(2,), a=5)) == {"a": 32, "b": [9]}
    assert nest.map_structure_up_to({"a": 0, "b": [0]}, len, {"a": (1, 2), "b": [(1, 2, 3)]}) == {"a": 2, "b": [3]}


@pytest.mark.parametrize(
    ("first", "second"),
    [((1, 2), (1,)), ((1, 2), 1), (1, (1,)), ({"a": 1}, {"b": 1}), ({"a": 1}, [1]), ((1, 2), Step(1, 2))],
)
def test_nests_that_differ_are_refused(first, second):
    with pytest.raises(InputError, match=r"expected a .*, got"):
        nest.map_structure(max, first, second)


def test_packing_needs_one_value_for_each_leaf():
    with pytest.raises(InputError, match=r"expected 2 values .* got 3"):
        nest.pack_sequence_as({"a": 0, "b": 0}, [1, 2, 3])


def test_get_field():
    value = {"a": [{"b": 7}, Step(8, 9)], "n": {3: 10}}
    paths = ["a.0.b", "a.1.action", "a.1.0", "a.-1.reward", "n.3", "", None]
    assert [nest.get_field(value, path) for path in paths] == [7, 9, 8, 8, 10, value, value]
    for path in ("c", "a.2", "a.0.b.c", "a..b"):
        with pytest.raises(InputError, match=f"bad path '{path}'"):
            nest.get_field(value, path)


def test_tensor_spec():
    spec = TensorSpec([2, np.int64(3)], "float64")
    assert (spec.shape, spec.dtype, spec.ndim, spec.numel) == ((2, 3), torch.float64, 2, 6)
    assert (TensorSpec(()).dtype, TensorSpec(()).numel) == (torch.float32, 1)
    torch.testing.assert_close(spec.zeros(), torch.zeros(2, 3, dtype=torch.float64))
    torch.testing.assert_close(spec.ones([4, 5]), torch.ones(4, 5, 2, 3, dtype=torch.float64))
    assert TensorSpec.from_tensor(spec.randn((1000,)), from_dim=1) == spec
    assert spec.randn((1000,)).std() == pytest.approx(1, abs=0.05)
    kinds = [TensorSpec((), dtype) for dtype in ("bfloat16", "uint8", "bool")]
    assert [(kind.is_continuous, kind.is_discrete) for kind in kinds] == [(True, False), (False, True), (False, True)]


def test_specs_are_immutable_comparable_and_picklable():
    spec = BoundedTensorSpec((2,), minimum=-1, maximum=[1, 3])
    spec.maximum.zero_()
    with pytest.raises(AttributeError, match="immutable"):
        spec.shape = (3,)
    same = BoundedTensorSpec([2], "float32", np.array([-1, -1]), torch.tensor([1.0, 3.0]))
    assert len({spec, same, pickle.loads(pickle.dumps(spec))}) == 1
    assert len({spec, TensorSpec((2,)), TensorSpec((2,), "int64"), BoundedTensorSpec((2,))}) == 4


def test_samples_fill_the_inclusive_bounds():
    whole = BoundedTensorSpec((2,), "int32", [-1, 5], [1, 5]).sample((3000,))
    assert whole.dtype == torch.int32
    assert [column.unique().tolist() for column in whole.T] == [[-1, 0, 1], [5]]
    assert (whole[:, 0] + 1).bincount().min() > 900
    real = BoundedTensorSpec((2,), minimum=-1, maximum=[1, 3]).sample((3000,))
    assert (*real.amin(0).tolist(), *real.amax(0).tolist()) == pytest.approx((-1, -1, 1, 3), abs=0.02)
    assert BoundedTensorSpec((), "bool").sample((50,)).unique().tolist() == [False, True]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: TensorSpec(17), TypeError, r"such as \(17,\)"),
        (lambda: TensorSpec((-1,)), ValueError, "at least 0, got -1"),
        (lambda: TensorSpec((2.5,)), TypeError, "got 2.5"),
        (lambda: TensorSpec((), "real"), TypeError, "got 'real'"),
        (lambda: TensorSpec(()).zeros(5), TypeError, "outer_dims must be a list or tuple"),
        (lambda: TensorSpec((), "int64").randn(), TypeError, "floating-point"),
        (lambda: BoundedTensorSpec((), minimum=2), ValueError, "must not exceed"),
        (lambda: BoundedTensorSpec((2,), maximum=[1, 2, 3]), ValueError, r"shape \[3\], which does not fit \[2\]"),
        (lambda: BoundedTensorSpec((), "int64", 0.5, 3), ValueError, "whole numbers"),
        (lambda: BoundedTensorSpec((), "int64", 0, float("inf")), ValueError, "whole numbers"),
        (lambda: BoundedTensorSpec((), "uint8", -1, 255), ValueError, "fit torch.uint8"),
        (lambda: BoundedTensorSpec((), maximum=float("inf")).sample(), ValueError, "infinite"),
        (lambda: from_gym_space(spaces.Text(3)), TypeError, "Box, Discrete, Dict or Tuple"),
        (lambda: make_parallel_spec((4,), 3), TypeError, "must be a TensorSpec"),
    ],
)
def test_bad_specs(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_from_gym_space():
    largest = np.finfo(np.float32).max
    space = spaces.Dict(
        pixels=spaces.Box(0, 255, (3, 2, 2), np.uint8),
        rest=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-np.inf, np.array([1, 1e300]), dtype=np.float64)]),
    )
    assert from_gym_space(space) == {
        "pixels": BoundedTensorSpec((3, 2, 2), "uint8", 0, 255),
        "rest": (BoundedTensorSpec((), "int64", -1, 1), BoundedTensorSpec((2,), "float32", -np.inf, [1, largest])),
    }


@pytest.mark.parametrize(("low", "high"), [(-0.1, 0.1), (0.1, 0.7), (-0.7, -0.3), (-1e300, 1e-60), (-1, np.inf)])
def test_the_bounds_of_a_float64_box_are_inside_it(low, high):
    box = spaces.Box(low, high, (), np.float64)
    spec = from_gym_space(box)
    for bound, outwards in ((spec.minimum, -np.inf), (spec.maximum, np.inf)):
        assert box.contains(bound.numpy())
        assert bound.isinf() or not box.contains(bound.nextafter(torch.tensor(outwards)).numpy())


def test_a_float64_box_with_no_float32_in_it():
    assert from_gym_space(spaces.Box(0.1, 0.1, (2,), np.float64)) == BoundedTensorSpec((2,), "float32", 0.1, 0.1)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64", "int8", "float16", "bool"])
def test_a_box_of_each_dtype(dtype):
    box = spaces.Box(0, 1, (3,), dtype)
    spec = from_gym_space(box)
    assert spec == BoundedTensorSpec((3,), dtype, 0, [1, 1, 1])
    assert box.contains(spec.sample().numpy())


def test_make_parallel_spec_keeps_dtype_and_bounds():
    specs = {"a": BoundedTensorSpec((2,), "int32", 0, [1, 3]), "b": TensorSpec(())}
    wanted = {"a": BoundedTensorSpec((5, 2), "int32", 0, [1, 3]), "b": TensorSpec((5,))}
    assert make_parallel_spec(specs, 5) == wanted
    assert make_parallel_spec(specs, 5)["a"].sample((7,)).shape == (7, 5, 2)


def test_make_parallel_input_does_not_copy():
    x = torch.randn(5, 4)
    shared = make_parallel_input({"x": x, "nothing": None}, 3)
    assert (shared["x"].shape, shared["x"].stride(1), shared["x"].data_ptr()) == ((5, 3, 4), 0, x.data_ptr())
    assert shared["nothing"] is None
