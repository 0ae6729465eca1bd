"""An error names the child's path, what was expected and what came."""

import numpy as np
import pytest
import torch
from torch import nn

from alf_lite import BoundedTensorSpec, InputError, TensorSpec, make_parallel, make_parallel_input, make_parallel_spec
from alf_lite import layers as L
from alf_lite import networks as N
from tests.catalogue import ACTION, CHOICE, OBSERVATION

ones = torch.ones
BOTH = (OBSERVATION, ACTION)


def assert_refused(call, error, *phrases):
    with pytest.raises(error) as caught:
        call()
    assert all(phrase in str(caught.value) for phrase in phrases), caught.value


@pytest.mark.parametrize(
    ("module", "args", "phrases"),
    [
        (L.FC(4, 2), [ones(5, 7, 4)], ["FC: ", "[B, 3, ...]", "[5, 7, 4]"]),
        (L.FC(4, 2), [ones(5, 1, 4)], ["[B, 3, ...]", "[5, 1, 4]"]),
        (L.FC(4, 2), [ones(5, 4)], ["[5, 4]", "make_parallel_input(x, 3)"]),
        (L.FC(3, 2), [ones(5, 3)], ["FC: ", "got [5, 3]"]),
        (L.FC(4, 2), [ones(5, 3, 6)], ["FC: ", "4]", "got [5, 3, 6]"]),
        (L.FC(4, 2), [np.ones((5, 3, 4))], ["expected a tensor, got ndarray"]),
        (L.FC(4, 2), [(ones(5, 3, 4),)], ["expected a tensor, got ([5, 3, 4])"]),
        (L.Conv2D(2, 2, 1), [ones(5, 3, 4, 6, 6)], ["Conv2D: ", "2, H, W]", "got [5, 3, 4, 6, 6]"]),
        (L.Scale(2), [{"a": ones(5, 3), "b": ones(5, 4)}], ["Scale: ", "[B, 3, ...]", "got [5, 4]"]),
        (L.Sum(1), [ones(5, 3, 4)], ["Sum: dim 1 is out of range", "[5, 3, 4]"]),
        (L.Sum(-2), [ones(5, 3, 4)], ["dim -2 is out of range"]),
        (L.Permute(0, 0), [ones(5, 3, 2, 2)], ["(0, 0)", "[5, 3, 2, 2]"]),
        (L.Reshape(-1, 3), [ones(5, 3, 4)], ["[-1, 3]", "[5, 3, 4]"]),
        (L.OneHot(3), [ones(5, 3)], ["expected integers, got torch.float32"]),
        (L.AddN(), [(ones(3, 3, 3), ones(3, 3))], ["AddN: ", "([3, 3, 3], [3, 3])"]),
        (L.NestSum(), [(ones(5, 3, 2), ones(5, 3, 4))], ["NestSum: ", "([5, 3, 2], [5, 3, 4])"]),
        (L.NestConcat(), [(ones(5, 3, 2), ones(6, 3, 2))], ["only in dim -1", "([5, 3, 2], [6, 3, 2])"]),
        (L.NestConcat(), [(ones(5, 3, 2), None)], ["a nest of tensors", "NoneType"]),
        (L.NestConcat({"a": 1}), [{"b": ones(5, 3, 2)}], ["like {a: _}", "got {b: [5, 3, 2]}"]),
        (L.GetFields("a.1"), [{"a": [ones(5, 3)]}], ["GetFields: bad path 'a.1'", "([5, 3])"]),
        (
            N.Sequential(L.FC(4, 5), head=N.Branch(q=L.Sequential(L.FC(5, 6), L.FC(7, 1)))),
            [ones(2, 4)],
            ["Sequential.head.q.1 (FC): ", "7]", "got [2, 3, 6]"],
        ),
        (N.Sequential(("input.c", L.FC(4, 2))), [{"a": ones(5, 3, 4)}], ["bad path 'input.c'", "{a: [5, 3, 4]}"]),
        (N.Sequential(torch.tanh), [ones(5, 4)], ["[5, 4]", "make_parallel_input"]),
        (N.Parallel([torch.tanh] * 2), [ones(5, 3, 4)], ["Parallel: expected a nest like (_, _), got [5, 3, 4]"]),
        (N.CriticNetwork(BOTH), [ones(5, 6)], ["CriticNetwork: expected a nest like ([4], [2]), got [5, 6]"]),
        (N.CriticNetwork(BOTH), [(ones(5, 4), ones(5, 7, 2))], ["input.1 [B, 3, 2] or shared [B, 2], got [5, 7, 2]"]),
        (N.ValueNetwork(OBSERVATION), [ones(4)], ["[B, 3, 4] or shared [B, 4], got [4]"]),
        (N.ValueNetwork(OBSERVATION), [np.ones((5, 4))], ["got ndarray"]),
        (N.ValueNetwork(OBSERVATION), [ones(5, 4), ones(5, 2)], ["expected no state, got [5, 2]"]),
        (N.GRUCell(4, 2), [ones(5, 4), ones(5, 2)], ["GRUCell: expected state [5, 3, 2], got [5, 2]"]),
        (N.GRUCell(4, 2), [ones(5, 4), ones(1, 3, 2)], ["expected state [5, 3, 2], got [1, 3, 2]"]),
        (N.LSTMCell(4, 2), [ones(5, 4), ones(5, 3, 2)], ["expected state ([5, 3, 2], [5, 3, 2]), got [5, 3, 2]"]),
        (N.Sequential(L.FC(4, 4), N.GRUCell(4, 2)), [ones(5, 4), [ones(5, 3, 2)]], ["state ((), [5, 3, 2])"]),
        (N.Residue(L.FC(4, 1)), [ones(5, 4)], ["Residue: ", "[5, 3, 4], got [5, 3, 1]"]),
        (N.NetworkWrapper(torch.add, OBSERVATION, OBSERVATION), [ones(5, 4)], ["(output, state), got [5, 3, 4]"]),
        (N.WithPrior(N.ActorDistributionNetwork(OBSERVATION, CHOICE)), [ones(5, 4)], ["tensors, got Categorical"]),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Module) else "",
)
def test_bad_calls(module, args, phrases):
    assert_refused(lambda: make_parallel(module, 3)(*args), InputError, *phrases)


def test_input_is_shared_only_at_the_outermost_call():
    net = N.Sequential(N.ValueNetwork(OBSERVATION), N.GRUCell(3, 2))  # the values are [B, n], which looks like [B, 3]
    for module in (net, net.make_parallel(3)):
        assert_refused(lambda m=module: m(ones(5, 4)), InputError, "Sequential.1 (GRUCell): ", "3]", "got [5")
        assert_refused(lambda m=module: m.unroll(ones(2, 5, 4)), InputError, "Sequential.1 (GRUCell): ")


@pytest.mark.parametrize(
    ("args", "phrase"),
    [
        ([ones(5)], "expected inputs [T, B, ...]"),
        ([ones(0, 5, 4)], "T at least 1"),
        ([ones(2, 5, 7)], "[B, 3, 4] or shared [B, 4], got [5, 7]"),
        ([ones(2, 5, 4), ones(5, 2)], "expected state [5, 3, 2]"),
        ([ones(2, 5, 4), None, ones(2, 5)], "booleans [T, B] = [2, 5], got [2, 5] of torch.float32"),
        ([ones(2, 5, 4), None, ones(5, 2, dtype=torch.bool)], "got [5, 2]"),
    ],
)
def test_bad_unrolls(args, phrase):
    assert_refused(lambda: N.GRUCell(4, 2).make_parallel(3).unroll(*args), InputError, "GRUCell: ", phrase)


def test_other_errors_keep_their_type_and_get_the_path_as_a_note():
    net = N.Sequential(L.FC(4, 4), inner=L.Sequential(lambda x: x.missing))
    for module in (net, net.make_parallel(3)):
        with pytest.raises(AttributeError) as caught:
            module(ones(5, 4))
        assert caught.value.__notes__ == ["raised in Sequential.inner.0 (Lambda)"]


@pytest.mark.parametrize(
    ("build", "error", "phrase"),
    [
        (lambda: L.FC(0, 2), ValueError, "input_size must be an integer of at least 1, got 0"),
        (lambda: L.FC(4, 2.0), TypeError, "output_size must be an integer"),
        (lambda: L.FC(4, 2, "relu"), TypeError, "expected a module or a function, got a str"),
        (lambda: L.FC(4, 2, nn.ReLU), TypeError, "write ReLU(...)"),
        (lambda: L.FC(4, 2, kernel_initializer=0.1), TypeError, "kernel_initializer must be a function"),
        (lambda: L.Conv2D(1, 2, (1, 2, 3)), ValueError, "kernel_size must be an integer or a pair"),
        (lambda: L.Reshape(-1, -1), ValueError, "at most one -1"),
        (lambda: L.Sum((0, 1)), TypeError, "dim must be given as integers"),
        (lambda: L.NestConcat((0, 0)), ValueError, "at least one leaf"),
        (lambda: L.GetFields(), ValueError, "needs one of the two"),
        (lambda: L.Sequential(N.GRUCell(4, 2)), TypeError, "use networks.Sequential"),
        (lambda: L.Branch(torch.neg, a=torch.neg), ValueError, "in one way"),
        (lambda: N.Sequential(L.Identity), TypeError, "write Identity(...)"),
        (lambda: N.Sequential([torch.neg] * 2), TypeError, "use steps="),
        (lambda: N.Sequential([torch.neg] * 3), TypeError, "use steps="),
        (lambda: N.Sequential(a=("b", torch.neg), b=torch.neg), ValueError, "bad path 'b' in step 'a'"),
        (lambda: N.Sequential(a=torch.neg, output="c"), ValueError, "one of ['input', 'a']"),
        (lambda: N.Sequential(input=torch.neg), ValueError, "cannot be named 'input'"),
        (lambda: N.Sequential(("input.b", torch.neg), input_tensor_spec={"a": ACTION}), ValueError, "'input.b'"),
        (lambda: N.Sequential(torch.neg, input_tensor_spec=(4,)), TypeError, "must be a TensorSpec"),
        (lambda: N.Parallel([torch.neg], BOTH), ValueError, "expected a nest like (_), got ([4], [2])"),
        (lambda: N.TemporalPool(4, 2, mode="mean"), ValueError, "'skip', 'avg' or 'max', got 'mean'"),
        (lambda: N.TemporalPool(4, 2, 2, "int64", "avg"), ValueError, "floating-point dtype"),
        (lambda: N.Delay(OBSERVATION, -1), ValueError, "delay must be an integer of at least 0"),
        (lambda: N.Echo(torch.neg), ValueError, "input_tensor_spec of (input, echo)"),
        (lambda: N.Echo(L.FC(4, 2)), ValueError, "(input, echo), got [4]"),
        (lambda: N.NetworkWrapper(N.GRUCell(4, 2), OBSERVATION), TypeError, "a network already"),
        (lambda: N.EncodingNetwork(BOTH, fc_layer_params=[3]), ValueError, "pass a combiner"),
        (lambda: N.EncodingNetwork(CHOICE, fc_layer_params=[3]), ValueError, "Cast, OneHot or EmbeddingPreprocessor"),
        (lambda: N.EncodingNetwork(OBSERVATION, fc_layer_params=3), TypeError, "such as (256,); got 3"),
        (lambda: N.CriticNetwork(BOTH, joint_fc_layer_params=[8, 0]), ValueError, "each of joint_fc_layer_params"),
        (lambda: N.EncodingNetwork(OBSERVATION, last_activation=torch.tanh), ValueError, "pass last_layer_size"),
        (lambda: N.EncodingNetwork(OBSERVATION, output_tensor_spec=ACTION), ValueError, "has 2 elements"),
        (lambda: N.EncodingNetwork(TensorSpec((9, 9, 3)), conv_layer_params=[(2, 4, 1)]), ValueError, "(C, H, W)"),
        (lambda: N.EncodingNetwork(TensorSpec((3, 9, 9)), conv_layer_params=(2, 4, 1)), ValueError, "each of conv"),
        (lambda: N.CriticNetwork(OBSERVATION), TypeError, "(observation_spec, action_spec)"),
        (lambda: N.QNetwork(OBSERVATION, ACTION), ValueError, "BoundedTensorSpec of integers"),
        (lambda: N.ActorNetwork(OBSERVATION, CHOICE), ValueError, "continuous action"),
        (lambda: N.ActorNetwork(OBSERVATION, OBSERVATION), TypeError, "action_spec must be a BoundedTensorSpec"),
        (lambda: N.ActorNetwork(OBSERVATION, BoundedTensorSpec((), maximum=np.inf)), ValueError, "finite bounds"),
        (lambda: N.EmbeddingPreprocessor(TensorSpec((), "int64"), 3), TypeError, "BoundedTensorSpec of integers"),
    ],
)
def test_bad_constructions(build, error, phrase):
    assert_refused(build, error, phrase)


@pytest.mark.parametrize(
    ("cls", "args", "names"),
    [
        (N.CriticNetwork, [BOTH], ["use_fc_ln", "use_fc_bn"]),
        (N.DynamicsNetwork, [BOTH], ["prob"]),
        (N.ActorDistributionNetwork, BOTH, ["state_dependent_std", "scale_distribution"]),
        (N.TemporalPool, [4, 2], ["sliding"]),
        (L.Conv2D, [1, 2, 3], ["use_bias", "use_bn", "use_ln"]),
        (L.NestSum, [], ["average"]),
        (L.NestOuterProduct, [], ["padding"]),
        (L.NestConcat, [], ["nest_mask"]),
    ],
)
def test_a_switch_must_be_a_bool(cls, args, names):
    for name in names:
        for value in ("False", 0.1):
            with pytest.raises(TypeError, match=f"{name} must be True or False, got {value!r}"):
                cls(*args, **{name: value})
        cls(*args, **{name: np.True_})


@pytest.mark.parametrize(
    ("value", "error"),
    [(True, TypeError), ("0.1", TypeError), (-0.1, ValueError), (10, ValueError), (np.nan, ValueError)],
)
def test_dropout_must_be_a_probability(value, error):
    assert_refused(lambda: N.CriticNetwork(BOTH, dropout=value), error, "dropout must be a", "from 0 to 1")


@pytest.mark.parametrize("n", [0, -1, 1_000_001, 2.0, "3", True, None])
def test_n_out_of_range(n):
    for call in (
        lambda: L.FC(4, 2).make_parallel(n),
        lambda: L.Replicate(n),
        lambda: make_parallel_input(ones(5, 4), n),
        lambda: make_parallel_spec(OBSERVATION, n),
    ):
        assert_refused(call, ValueError if type(n) is int else TypeError, "from 1 to 1,000,000", f"got {n!r}")


def test_an_ensemble_too_large_for_memory_is_refused_before_any_draw():
    draws = []
    fc = L.FC(2048, 2048, kernel_initializer=lambda weight: draws.append(weight.zero_().shape))
    assert_refused(lambda: fc.make_parallel(1_000_000), MemoryError, "1,000,000 members", "GiB")
    assert len(draws) == 1
