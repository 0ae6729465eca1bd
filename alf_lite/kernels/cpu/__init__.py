"""The compiled forms of the kernels, for float32 on processors with AVX2 or AVX-512.

``loading`` and ``launch`` find machine code and run it. An operator has one file that checks its tensors and shares
out the work, and one ending in ``_kernels`` that Numba compiles, on top of ``vector``, ``maths`` and ``product``.
Numba is imported only to compile.
"""
