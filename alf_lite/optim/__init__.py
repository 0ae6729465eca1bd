"""Optimisers that keep the members of an ensemble apart."""

from alf_lite.optim.adam import Adam
from alf_lite.optim.per_member import PerMember

__all__ = ["Adam", "PerMember"]
