"""The Triton LSTM and GRU against torch's cells in float64, inside guards."""

import math

import pytest

from tests.kernels.on_triton import launches, needs_triton
from tests.kernels.random_cases import check_recurrence

pytestmark = needs_triton


def check(seed, spoil=None):
    with launches() as seen:
        check_recurrence(seed, spoil, on_triton=True)
    assert {"recurrent_kernels.forward", "recurrent_kernels.backward"} <= set(seen)


@pytest.mark.parametrize("seed", range(16))
def test_random_sequences(seed):
    check(seed)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("seed", [1, 2])
def test_one_bad_number_spreads_just_as_in_torch(seed, value):
    check(seed, lambda x: x[0, 0, 0, :1].fill_(value))
