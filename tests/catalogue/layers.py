"""The public layers."""

import torch
import torch.nn.functional as F
from torch import nn

from alf_lite import TensorSpec
from alf_lite import layers as L
from tests.catalogue.case import OBSERVATION, Case, integers, like, normal, pair

NAMED = like({"b": OBSERVATION, "a": (TensorSpec((2,)), OBSERVATION)})
INITIAL = {"kernel_init_gain": 0.5, "bias_init_value": 0.1}


def row_mean(x):
    return x.mean(1)


def tied():
    fc = L.FC(4, 4, torch.tanh)
    return L.Sequential(fc, fc)


CASES = {
    "FC": Case(lambda: L.FC(4, 5, torch.relu), normal(4)),
    "FC-square": Case(lambda: L.FC(4, 4), normal(4)),
    "FC-one_output": Case(lambda: L.FC(4, 1), normal(4)),
    "FC-one_input": Case(lambda: L.FC(1, 4, F.elu), normal(1)),
    "FC-no_bias": Case(lambda: L.FC(4, 5, F.silu, use_bias=False), normal(4)),
    "FC-middle_axes": Case(lambda: L.FC(4, 4, torch.tanh), normal(3, 2, 4)),
    "FC-use_bn": Case(lambda: L.FC(4, 4, torch.relu_, use_bn=True), normal(4)),
    "FC-use_ln": Case(lambda: L.FC(4, 4, torch.relu, use_ln=True), normal(4)),
    "FC-norms": Case(lambda: L.FC(4, 5, nn.PReLU(), use_bn=True, use_ln=True), normal(2, 4)),
    "FC-softmax": Case(lambda: L.FC(4, 4, nn.Softmax(1)), normal(4)),
    "FC-function": Case(lambda: L.FC(4, 4, F.normalize), normal(4)),
    "FC-dropout": Case(lambda: L.FC(4, 4, torch.relu, use_ln=True, dropout=0.25), normal(4), random=True),
    "FC-gain": Case(lambda: L.FC(4, 5, torch.sigmoid, **INITIAL), normal(4)),
    "FC-initializers": Case(
        lambda: L.FC(4, 5, kernel_initializer=nn.init.orthogonal_, bias_initializer=nn.init.normal_), normal(4)
    ),
    "FC-use_torch_init": Case(lambda: L.FC(4, 5, use_torch_init=True), normal(4)),
    "Conv2D": Case(lambda: L.Conv2D(2, 3, 2, use_ln=True, use_bn=True), normal(2, 4, 4)),
    "Conv2D-strides": Case(lambda: L.Conv2D(4, 4, (3, 2), torch.tanh, [2, 1], 1, **INITIAL), normal(4, 4, 4)),
    "Conv2D-no_bias": Case(
        lambda: L.Conv2D(1, 2, 1, nn.PReLU(2), use_bias=False, kernel_initializer=nn.init.orthogonal_), normal(1, 3, 2)
    ),
    "ConvTranspose2D": Case(lambda: L.ConvTranspose2D(2, 3, 2), normal(2, 3, 3)),
    "ConvTranspose2D-strides": Case(
        lambda: L.ConvTranspose2D(4, 4, 3, torch.tanh, 2, (1, 0), 1, **INITIAL), normal(4, 2, 3)
    ),
    "ConvTranspose2D-norms": Case(
        lambda: L.ConvTranspose2D(2, 3, 2, use_bias=True, use_bn=True, use_ln=True, kernel_initializer=nn.init.normal_),
        normal(2, 2, 2),
    ),
    "CausalConv1D": Case(
        lambda: L.CausalConv1D(2, 3, 2, 2, True, torch.tanh, True, True, kernel_initializer=nn.init.normal_, **INITIAL),
        normal(2, 4),
    ),
    "ResidueBlock": Case(
        lambda: L.ResidueBlock(2, 3, 3, 2, True, torch.tanh, False, bn_ctor=nn.InstanceNorm2d), normal(2, 2, 2)
    ),
    "BottleneckBlock": Case(
        lambda: L.BottleneckBlock(2, 3, (2, 2, 2), 1, True, False, False, bn_ctor=nn.InstanceNorm2d), normal(2, 2, 2)
    ),
    "TransformerBlock": Case(
        lambda: L.TransformerBlock(4, 2, 5, 3, 1, 3, 0.25, torch.tanh, "rel", False, False), normal(4, 4), random=True
    ),
    "RunningNormalizer": Case(lambda: L.RunningNormalizer((4,), 1e-3, 1.5), normal(2, 4)),
    "RunningNormalizer-auto_update": Case(lambda: L.RunningNormalizer(4, auto_update=False), normal(4)),
    "BatchRenorm": Case(lambda: L.BatchRenorm(4, 1e-2, 0.5, 1.2, 0.3, 0), normal(4)),
    "Identity": Case(L.Identity, normal(4)),
    "Identity-nest": Case(L.Identity, NAMED),
    "Cast": Case(L.Cast, integers(4, 3)),
    "Cast-dtype": Case(lambda: L.Cast("float64"), pair(4, 2)),
    "Transpose": Case(L.Transpose, normal(4, 4)),
    "Transpose-dims": Case(lambda: L.Transpose(-3, 2), normal(2, 3, 4)),
    "Permute": Case(lambda: L.Permute(2, 0, 1), normal(4, 4, 4)),
    "Permute-dims": Case(lambda: L.Permute(dims=[-1, 0]), normal(2, 3)),
    "Reshape": Case(lambda: L.Reshape(-1, 2), normal(2, 3)),
    "Reshape-flat": Case(lambda: L.Reshape((-1,)), normal(2, 3, 2)),
    "Reshape-scalar": Case(lambda: L.Reshape(shape=()), normal(1)),
    "Sum": Case(lambda: L.Sum(0), normal(4, 4)),
    "Sum-last": Case(lambda: L.Sum(-1), normal(4)),
    "OneHot": Case(lambda: L.OneHot(4), integers(4)),
    "AddN": Case(L.AddN, pair(4, 4, 1)),
    "Detach": Case(lambda: L.Sequential(a=L.FC(4, 4), b=L.Detach(), c=(("a", "b"), L.NestMultiply())), normal(4)),
    "Scale": Case(lambda: L.Scale(-2.5), pair(4, 2)),
    "ScaleGradient": Case(lambda: L.ScaleGradient(0.5), normal(4)),
    "GetFields": Case(lambda: L.GetFields(("b", "a.0")), NAMED),
    "GetFields-keywords": Case(lambda: L.GetFields(first="a.1", rest="a"), NAMED),
    "Lambda": Case(lambda: L.Lambda(torch.tril), normal(3, 3)),
    "Lambda-elementwise": Case(lambda: L.Lambda(torch.relu_), normal(4)),
    "Lambda-axis": Case(lambda: L.Lambda(row_mean), normal(4)),
    "Replicate": Case(lambda: L.Replicate(4), normal(4)),
    "Replicate-heads": Case(
        lambda: L.Sequential(L.FC(4, 4, torch.relu), L.Replicate(3), L.FC(4, 6, use_ln=True).make_parallel(3)),
        normal(4),
    ),
    "NestConcat": Case(L.NestConcat, NAMED),
    "NestConcat-nest_mask": Case(lambda: L.NestConcat({"b": 1, "a": (1, 0)}), NAMED),
    "NestConcat-dim": Case(lambda: L.NestConcat(dim=0), like([TensorSpec((4, 4)), TensorSpec((2, 4))])),
    "NestSum": Case(L.NestSum, pair(4, 4)),
    "NestSum-average": Case(lambda: L.NestSum(True, torch.relu_), pair(4, 4, 4)),
    "NestMultiply": Case(lambda: L.NestMultiply(nn.Softmax(1)), pair(4, 4)),
    "NestOuterProduct": Case(L.NestOuterProduct, like((TensorSpec((2, 2)), TensorSpec(()), OBSERVATION))),
    "NestOuterProduct-padding": Case(lambda: L.NestOuterProduct(torch.tanh, padding=True), pair(4, 2)),
    "Sequential": Case(
        lambda: L.Sequential(L.FC(4, 4), torch.relu_, L.FC(4, 4, torch.tanh, use_ln=True), nn.Linear(4, 1)), normal(4)
    ),
    "Sequential-paths": Case(
        lambda: L.Sequential(a=("input.0", L.FC(4, 4)), b=(("a", "input.1"), L.AddN()), output={"x": "a", "y": "b"}),
        pair(4, 4),
    ),
    "Sequential-steps": Case(
        lambda: L.Sequential(steps=[("a", "input", L.FC(4, 4)), torch.tanh, (["a", "input"], L.NestConcat())]),
        normal(4),
    ),
    "Sequential-tied": Case(tied, normal(4)),
    "Branch": Case(lambda: L.Branch(nn.ReLU(inplace=True), L.FC(4, 2), row_mean), normal(4)),
    "Branch-named": Case(lambda: L.Branch(b=L.FC(4, 2), a=L.Identity()), normal(4)),
    "Branch-branches": Case(lambda: L.Branch(branches={"a": [L.FC(4, 2), torch.tanh]}), normal(4)),
}
