"""Ensembles as saved programs: ``torch.export``, ``torch.jit.trace`` and ONNX."""

import onnxruntime
import pytest
import torch

from alf_lite.core.values import tensors_in
from tests.catalogue import CASES
from tests.probes import (
    LOOP_WARNING,
    Flat,
    assert_close,
    build,
    draw,
    every_third,
    run_python,
    some,
    unless_torch_fails,
)

pytestmark = pytest.mark.filterwarnings(
    LOOP_WARNING, "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


def batch_axes(example, other):
    """Marks as dynamic the axes in which two sets of inputs differ."""
    batch = torch.export.Dim("batch", min=1)
    return (
        tuple(
            {i: batch for i in range(a.ndim) if a.shape[i] != b.shape[i]} for a, b in zip(example, other, strict=True)
        ),
    )


def exported(module, example, other):
    return torch.export.export(module, example, dynamic_shapes=batch_axes(example, other))


def by_export(module, example, other):
    return exported(module, example, other).module()


def by_trace(module, example, other):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch no longer has torch.jit.trace")
    return torch.jit.trace(module, example, check_trace=False)


def by_onnx(module, example, other):
    program = torch.onnx.export(module, example, dynamic_shapes=batch_axes(example, other), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), providers=["CPUExecutionProvider"])

    def run(*tensors):
        feed = {slot.name: x.contiguous().numpy() for slot, x in zip(session.get_inputs(), tensors, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, feed)))

    return run


def check(convert, name):
    def run(module):
        example, *others = (draw(name, module, batch) for batch in (5, 9, 1))
        flat = Flat(module, example).eval()
        program = convert(flat, tuple(tensors_in(example)), tensors_in(others[0]))
        for args in (example, *others):
            assert_close(program(*tensors_in(args)), flat(*tensors_in(args)))

    with unless_torch_fails(name, run):
        run(build(name)[0])


FAMILIES = (
    *("FC-norms", "ConvTranspose2D-norms", "Sequential-paths", "Replicate-heads", "Lambda-axis", "NestOuterProduct"),
    *("CriticNetwork-encoders", "ActorNetwork", "ActorDistributionNetwork-nest", "DynamicsNetwork-prob"),
    *("LSTMEncodingNetwork", "Sequential-recurrent", "Echo", "TemporalPool", "WithPrior", "nn.Sequential-conv"),
    *("nn.Embedding", "nn.GRU-batch_first", "nn.MultiheadAttention", "foreign-critic", "foreign-parameter"),
    *("foreign-module_list", "foreign-recurrent", "foreign-Network_subclass", "foreign-hooked", "FC-ensemble"),
)


@pytest.mark.parametrize("name", some(*FAMILIES, "nn.Embedding-max_norm"))
def test_export_with_a_dynamic_batch(name, tuned):
    check(by_export, name)


# A trace records one side of a branch on the data, in a plain module too.
@pytest.mark.parametrize("name", [name for name in every_third(CASES, 1) if name != "foreign-branching"])
def test_trace(name, tuned):
    check(by_trace, name)


@pytest.mark.parametrize(
    "name",
    some(
        *("FC-norms", "CriticNetwork-encoders", "ActorDistributionNetwork-nest", "LSTMEncodingNetwork"),
        *("TemporalPool", "nn.Sequential-conv", "foreign-critic", "FC-ensemble"),
    ),
)
def test_onnx(name, tuned):
    check(by_onnx, name)


@pytest.mark.parametrize("strict", [False, True])
def test_a_network_exports_as_it_is_with_shared_input(strict):
    ensemble, batch = build("CriticNetwork")[0], {0: torch.export.Dim("batch")}
    example, other = ((torch.randn(size, 4), torch.randn(size, 3, 2)) for size in (5, 3))
    program = torch.export.export(ensemble, (example,), dynamic_shapes=[(batch, batch)], strict=strict)
    assert list(program.state_dict) == list(ensemble.state_dict())
    assert_close(program.module()(other), ensemble(other))


def test_foreign_code_exports_as_it_is():
    ensemble, example = build("foreign-critic")
    shapes, batch = torch.export.ShapesCollection(), torch.export.Dim("batch")
    for x in example:
        shapes[x] = {0: batch}
    other = draw("foreign-critic", ensemble, 3)
    assert_close(torch.export.export(ensemble, example, dynamic_shapes=shapes).module()(*other), ensemble(*other))


RUN_SAVED = """
import sys, warnings
from pathlib import Path
sys.modules["alf_lite"] = sys.modules["gin"] = sys.modules["tests"] = None  # importing these now fails
import torch
warnings.simplefilter("ignore")
for path in Path(sys.argv[1]).glob("*.inputs"):
    programs = [torch.export.load(path.with_suffix(".pt2")).module()]
    programs += [torch.jit.load(path.with_suffix(".trace"))] if hasattr(torch.jit, "trace") else []
    torch.save([program(*torch.load(path)) for program in programs], path.with_suffix(".outputs"))
"""


def test_saved_programs_run_without_the_library(tmp_path, tuned):
    wanted = []
    for number, name in enumerate(FAMILIES[::3]):
        ensemble, args = build(name)
        flat, path = Flat(ensemble, args).eval(), tmp_path / str(number)
        example, other = tuple(tensors_in(args)), tensors_in(draw(name, ensemble, 9))
        torch.export.save(exported(flat, example, other), path.with_suffix(".pt2"))
        if hasattr(torch.jit, "trace"):
            torch.jit.save(by_trace(flat, example, other), path.with_suffix(".trace"))
        torch.save(other, path.with_suffix(".inputs"))
        wanted.append([flat(*other)] * (1 + hasattr(torch.jit, "trace")))
    run_python("-c", RUN_SAVED, tmp_path)
    assert_close([torch.load(tmp_path / f"{number}.outputs") for number in range(len(wanted))], wanted)
