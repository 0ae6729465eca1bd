"""Compiles each Triton kernel for an H100, which needs no GPU. It is a program, as the tests' Triton interprets."""

import importlib
from unittest import mock

from alf_lite.kernels.cuda import adam, launch, mlp_plan, recurrent

MOST_SHARED_BYTES = 227 * 1024


class Built:
    def __init__(self, name, types, plan, warps, stages, device):
        target = importlib.import_module("triton.backends.compiler").GPUTarget("cuda", 90, 32)
        self.plan, self.compiled = plan, launch.build(name, types, plan, warps, stages, target)
        assert self.compiled.metadata.shared <= MOST_SHARED_BYTES
        print(name)


def main():
    shapes = (2, 24, 7), (2, 24), (2, 24), (2, 24), (2, 1, 24), None, None, None
    passes = mlp_plan.Passes("members True gelu,1,1e-05,0.1 tanh,0,0,0", 0, "tf32x3", 2, 50, shapes)
    passes.forward(True, False, False)
    passes.backward(False, True, *[shape is not None for shape in shapes])
    for name, kind in [("forward", "lstm"), ("backward", "gru")]:
        recurrent.scan_of(name, kind, 12, 0, "tf32x3", True, True, True, True)
    adam.kernels(0)
    Built("tiles.nothing", {}, None, 1, 1, 0)


if __name__ == "__main__":
    with mock.patch.object(launch, "Kernel", Built), mock.patch.object(launch, "processors", lambda _: 132):
        main()
