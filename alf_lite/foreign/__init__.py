"""Runs other people's modules as ensembles: on a kernel, under vmap, or in a loop."""
