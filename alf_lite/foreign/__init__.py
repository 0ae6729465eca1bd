"""Runs other people's modules as ensembles: on a kernel, under vmap, or in a loop."""

from alf_lite.foreign import lookalike  # noqa: F401 (it and the modules that it imports register the wrappers)
