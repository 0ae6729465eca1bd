"""Kinds of code that users write, and ensembles as members."""

import torch
import torch.nn.functional as F
from torch import nn

from alf_lite import layers, make_parallel, networks
from tests.catalogue.case import OBSERVATION, Case, normal, several


class HandWrittenCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(6, 5)
        self.out = nn.Linear(5, 1)

    def forward(self, observation, action):
        return self.out(F.relu(self.hidden(torch.cat([observation, action], 1)))).view(-1)


class DataDependent(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x) if self.fc(x).sum().item() > 0 else -self.fc(x)


class Gated(nn.Module):
    """Has a parameter and a constant of its own, and works in place."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.empty(4))
        self.register_buffer("offset", torch.arange(4.0), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.gate)

    def forward(self, x):
        x += self.offset
        return {"gated": x * self.gate, "largest": x.argmax(1)}


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([layers.FC(4, 4, torch.relu), nn.BatchNorm1d(4), nn.Linear(4, 4)])

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 4, 2)
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(self.conv(x).mT)[0][:, -1]


class DoubledFC(layers.FC):
    def forward(self, x):
        return 2 * super().forward(x).flip(1)


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x).flip(1)


class Leaky(networks.Network):
    def __init__(self):
        super().__init__(OBSERVATION, OBSERVATION)
        self.fc = layers.FC(4, 4, torch.tanh)

    def forward(self, x, state=()):
        total = state / 2 + self.fc(x)
        return total.sum(1), total


def negate_output(module, args, output):
    return -output


def hooked():
    linear = nn.Linear(4, 4)
    linear.register_forward_hook(negate_output)
    return linear


CASES = {
    "foreign-critic": Case(HandWrittenCritic, several(normal(4), normal(2))),
    "foreign-parameter": Case(Gated, normal(4)),
    "foreign-module_list": Case(Blocks, normal(4)),
    "foreign-recurrent": Case(Reader, normal(2, 4)),
    "foreign-FC_subclass": Case(lambda: DoubledFC(4, 4, torch.relu), normal(4)),
    "foreign-Linear_subclass": Case(lambda: DoubledLinear(4, 4), normal(4)),
    "foreign-Network_subclass": Case(Leaky, normal(4)),
    "foreign-branching": Case(DataDependent, normal(4), loops=True),
    "foreign-hooked": Case(hooked, normal(4), loops=True),
    "foreign-ensemble": Case(lambda: make_parallel(nn.Linear(4, 3), 2), normal(2, 4)),
    "FC-ensemble": Case(lambda: layers.FC(4, 3, torch.relu, use_bn=True).make_parallel(2), normal(2, 4)),
}
