"""Layers: modules that map ``x`` to ``y``, plain or as an ensemble."""

from alf_lite.core.ensembles import make_parallel as make_parallel_net
from alf_lite.core.layer import Lambda, Layer
from alf_lite.core.values import make_parallel_input, make_parallel_spec
from alf_lite.layers.combiners import AddN, NestConcat, NestMultiply, NestOuterProduct, NestSum
from alf_lite.layers.containers import Branch, Sequential
from alf_lite.layers.conv import CausalConv1D, Conv2D, ConvTranspose2D
from alf_lite.layers.fc import FC
from alf_lite.layers.norms import BatchRenorm, RunningNormalizer
from alf_lite.layers.residual import BottleneckBlock, ResidueBlock
from alf_lite.layers.simple import (
    Cast,
    Detach,
    GetFields,
    Identity,
    OneHot,
    Permute,
    Replicate,
    Reshape,
    Scale,
    ScaleGradient,
    Sum,
    Transpose,
)
from alf_lite.layers.transformer import TransformerBlock

__all__ = [
    "FC",
    "AddN",
    "BatchRenorm",
    "BottleneckBlock",
    "Branch",
    "Cast",
    "CausalConv1D",
    "Conv2D",
    "ConvTranspose2D",
    "Detach",
    "GetFields",
    "Identity",
    "Lambda",
    "Layer",
    "NestConcat",
    "NestMultiply",
    "NestOuterProduct",
    "NestSum",
    "OneHot",
    "Permute",
    "Replicate",
    "Reshape",
    "ResidueBlock",
    "RunningNormalizer",
    "Scale",
    "ScaleGradient",
    "Sequential",
    "Sum",
    "TransformerBlock",
    "Transpose",
    "make_parallel_input",
    "make_parallel_net",
    "make_parallel_spec",
]
