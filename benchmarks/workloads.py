"""What is timed: the named workloads, and unseen ones drawn from a seed."""

import random
from dataclasses import dataclass

import torch

from benchmarks.families import MLP, Convolutions, Family, FrameStack, MLPWithPrior, Recurrence
from benchmarks.modules import CrossQ, Residual, Transformer

TIMINGS = ("forward", "forward and backward", "update")


@dataclass
class Workload:
    name: str
    group: str
    n: int
    batch: int
    family: Family
    interfaces: tuple[str, ...] = ("network",)
    """The ways of calling alf_lite to time; see ``contenders.ours``."""
    actions: int = 0
    """If not 0, the input comes as an observation and this many action features, and ours is a CriticNetwork."""
    targets: int = 0
    """If not 0, the target pass uses only this many members."""
    shared: bool = True
    """Whether all members get the same batch."""
    diversity: bool = False
    """Whether the loss has EDAC's term, which needs a double backward."""
    autocast: bool = False
    timings: tuple[str, ...] = TIMINGS
    dtype: torch.dtype = torch.float32

    def draw_targets(self) -> list[int] | None:
        """The members of one target pass, or None for all."""
        return random.sample(range(self.n), self.targets) if self.targets else None

    def is_shared(self, x: torch.Tensor) -> bool:
        """Whether ``x`` has no member axis."""
        return x.ndim == 1 + bool(self.family.steps) + len(self.family.shape)


_CRITIC, _DEEP = MLP((23, 256, 256, 1)), MLP((23, 256, 256, 256, 1))
_PETS = MLP((23, 200, 200, 200, 200, 36), "silu")
_SMALL_IMAGES = Convolutions((4, 10, 10), [(16, 3, 1), (16, 3, 1)])
_EVERY_WAY = ("layers", "gin", "nn.Sequential", "hand-written", "compiled")

NAMED = [
    Workload("REDQ", "large", 10, 256, _CRITIC, ("network", *_EVERY_WAY), actions=6, targets=2),
    Workload("RLPD", "large", 10, 256, MLP((23, 256, 256, 1), norm=True), actions=6),
    Workload("SAC-N, 50", "large", 50, 256, _DEEP, ("network", "compiled"), actions=6),
    Workload("SAC-N, 500", "large", 500, 256, _DEEP, actions=6),
    Workload("TQC", "large", 5, 256, MLP((23, 512, 512, 512, 25)), actions=6),
    Workload("TD-MPC2", "large", 5, 768, MLP((518, 512, 512, 101), "mish", norm=True), actions=6),
    Workload("PETS", "large", 7, 256, _PETS, shared=False),
    Workload("PETS, 8,000 rows", "large", 7, 8000, _PETS),
    Workload("PETS, 100,000 rows", "large", 7, 100_000, _PETS, timings=TIMINGS[:1]),
    Workload("SAC", "small", 2, 256, _CRITIC, ("network", *_EVERY_WAY), actions=6),
    Workload("Bootstrapped DQN", "small", 20, 128, MLPWithPrior((50, 50, 50, 3))),
    Workload("Population", "small", 256, 32, MLP((23, 64, 64, 1)), shared=False),
    Workload("Atari encoder", "large images", 5, 32, Convolutions((4, 84, 84), [(32, 8, 4), (64, 4, 2), (64, 3, 1)])),
    Workload("Small images", "small images", 20, 32, _SMALL_IMAGES, ("network", "nn.Sequential")),
    Workload("LSTM 64-128", "recurrent", 8, 64, Recurrence("LSTM", 64, 128), ("network", "module")),
    Workload("LSTM 16-32", "recurrent", 32, 16, Recurrence("LSTM", 16, 32)),
    Workload("GRU 64-128", "recurrent", 8, 64, Recurrence("GRU", 64, 128)),
    Workload("GRU 16-32", "recurrent", 32, 16, Recurrence("GRU", 16, 32), ("network", "module")),
    Workload("TemporalPool stack", "recurrent", 8, 64, FrameStack((64, 128, 128, 6))),
    Workload("Transformer", "user's module", 10, 256, Transformer((8, 64)), ("module",)),
    Workload("CrossQ, 2 x 1024", "user's module", 2, 512, CrossQ((23, 1024, 1024, 1)), ("module", "layers")),
    Workload("CrossQ, 10 x 256", "user's module", 10, 512, CrossQ((23, 256, 256, 1)), ("module", "layers")),
    Workload("Normalised residual MLP", "user's module", 10, 256, Residual(23, 128, 2), ("module",)),
    Workload("EDAC", "other", 50, 256, _DEEP, actions=6, diversity=True, timings=TIMINGS[1:]),
    Workload("REDQ, bfloat16", "other", 10, 256, _CRITIC, actions=6, targets=2, autocast=True),
    Workload("One layer", "other", 10, 256, MLP((256, 256)), ("layers",), shared=False),
    Workload("Acting", "acting", 10, 1, _CRITIC, ("network", "nn.Sequential"), actions=6, timings=TIMINGS[:1]),
]
QUICK = ("REDQ", "SAC", "PETS", "Small images", "GRU 16-32", "Acting")


def unseen(seed: int, count: int) -> list[Workload]:
    """Workloads of random shape: mostly MLPs, with a convolution and a recurrence in every six."""
    draw = random.Random(seed)

    def size(low: int, high: int) -> int:
        return round(low * (high / low) ** draw.random())

    found = []
    for i in range(count):
        n, batch = size(2, 48), size(16, 96 if i % 6 > 3 else 768)
        family: Family
        if i % 6 == 4:
            side = size(10, 40)
            convs = [(size(8, 48), draw.choice([3, 4]), draw.choice([1, 2])), (size(8, 48), 3, 1)]
            family, text = Convolutions((size(1, 6), side, side), convs), f"{side}x{side} convs {convs}"
        elif i % 6 == 5:
            family = Recurrence(draw.choice(["LSTM", "GRU"]), size(4, 96), size(16, 160), size(6, 40))
            text = f"{family.kind} {family.inputs}-{family.hidden}, {family.steps} steps"
        else:
            sizes = (size(3, 200), *[size(32, 512)] * draw.randint(1, 3), size(1, 40))
            family = MLP(sizes, draw.choice(["relu", "relu", "silu", "mish"]), draw.random() < 0.3)
            text = "-".join(map(str, sizes)) + f" {family.activation}" + ", norm" * family.norm
        shared = i % 6 > 3 or draw.random() < 0.5
        ways = {4: ("nn.Sequential",), 5: ("module",)}.get(i % 6, _EVERY_WAY)
        found.append(
            Workload(f"{n} x {text}, batch {batch}", "unseen", n, batch, family, ("network", *ways), shared=shared)
        )
    return found
