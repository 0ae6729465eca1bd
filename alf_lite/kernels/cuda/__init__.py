"""The compiled forms of the kernels for float32 on NVIDIA GPUs, in Triton.

``launch`` compiles and runs them. An operator has one file that checks its tensors and shares out the work, and one
ending in ``_kernels`` that Triton compiles, on top of ``tiles``. Triton is imported only once a GPU is used.
"""
