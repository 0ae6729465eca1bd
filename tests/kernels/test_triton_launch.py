"""When the Triton kernels are used, and that they compile."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from alf_lite.kernels.cuda import launch
from tests.kernels.on_triton import needs_triton


@needs_triton
def test_every_kernel_compiles_for_an_h100():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("built_for_a_gpu.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, len(set(done.stdout.split()))) == (0, 8), done.stderr


@pytest.mark.parametrize(
    ("choice", "capability", "error", "reason"),
    [
        ("triton", (8, 6), None, None),
        ("", (9, 0), None, "only with ALF_LITE_KERNELS=triton"),
        ("triton", (7, 5), None, "8.0 or more"),
        ("portable", (9, 0), None, "ALF_LITE_KERNELS=portable"),
        ("triton", (9, 0), ImportError, "not installed"),
        ("triton", (9, 0), RuntimeError("no C compiler"), "does not work"),
    ],
)
def test_what_keeps_a_gpu_on_the_portable_path(choice, capability, error, reason, monkeypatch, recwarn):
    def load(*_):
        if error:
            raise error

    monkeypatch.setattr(launch, "CHOICE", choice)
    monkeypatch.setattr(launch, "Kernel", load)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    found = launch._obstacle.__wrapped__(0)
    assert found is None if reason is None else reason in found
    assert ["no C compiler" in str(warning.message) for warning in recwarn] == [True] * (reason == "does not work")
