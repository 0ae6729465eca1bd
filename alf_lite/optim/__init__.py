"""Optimisers that keep the members of an ensemble apart."""

from alf_lite.optim.adam import Adam

__all__ = ["Adam"]
