"""Each path of the convolution kernel against ``torch.nn.functional`` in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from alf_lite import layers, make_parallel_input
from alf_lite.kernels import conv
from alf_lite.kernels.cpu.loading import ready


@pytest.fixture(params=["grouped", "shared", "grouped, compiled", "shared, compiled"])
def path(request, tuned, monkeypatch):
    if "compiled" not in request.param:
        monkeypatch.setattr(conv, "ready", lambda kernels: False)
    return request.param


def draw(path, batch=4, channels=2):
    if path.startswith("grouped"):
        return torch.randn(batch, 3, channels, 7, 6)
    return make_parallel_input(torch.randn(batch, channels, 7, 6), 3)


@pytest.mark.parametrize("batch, channels", [(4, 2), (4, 1), (1, 2)])
@pytest.mark.parametrize("activation", [torch.relu, torch.tanh])
@pytest.mark.parametrize("strides, padding, use_bias", [(1, 0, True), ((2, 1), (1, 2), True), ((2, 1), (1, 2), False)])
def test_outputs_and_gradients_of_both_orders(path, batch, channels, activation, strides, padding, use_bias):
    layer = layers.Conv2D(channels, 5, (3, 2), activation, strides, padding, use_bias, bias_init_value=0.1)
    ensemble = layers.Sequential(layer, layers.Reshape(-1)).make_parallel(3)
    weights, x = list(ensemble.parameters()), draw(path, batch, channels)
    own = [[weight[i].double() for weight in weights] + [None] for i in range(3)]
    wanted = torch.stack([F.conv2d(x[:, i].double(), *own[i][:2], strides, padding) for i in range(3)], 1)
    found = []
    for y in (ensemble(x), activation(wanted).flatten(2).float()):
        first = torch.autograd.grad(y.sin().sum(), weights, create_graph=True)
        found.append([y, first, torch.autograd.grad(first[0].square().sum(), weights)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-2)
    torch.testing.assert_close(found[0][0], found[1][0])
    assert all(grad.is_contiguous() for grad in found[0][1])


@pytest.mark.parametrize(
    "options", [{"padding": "same"}, {"padding": "valid"}, {"dilation": 2}, {"stride": (2,)}, {"stride": [2, 1]}]
)
@pytest.mark.parametrize("kernel", [(3, 3), (1, 3), (2, 3)])
@pytest.mark.filterwarnings("ignore:Using padding")
def test_other_forms_of_the_settings(path, options, kernel):
    weight, bias, x = torch.randn(3, 5, 2, *kernel), torch.randn(3, 5), draw(path)
    wanted = torch.stack([F.conv2d(x[:, i], weight[i], bias[i], **options) for i in range(3)], 1)
    torch.testing.assert_close(conv.conv(torch.conv2d, x, weight, bias, **options), wanted)


@pytest.mark.parametrize("channels", [1, 2])
def test_the_output_is_channels_last_on_onednn_and_contiguous_otherwise(path, channels):
    y = layers.Conv2D(channels, 5, 3).make_parallel(3)(draw(path, 4, channels))
    assert y.transpose(0, 1).is_contiguous() if "compiled" in path and ready("conv_kernels") else y.stride(2) == 1


def test_nan_in_one_member_reaches_no_other(path):
    ensemble, x = layers.Conv2D(2, 5, 3).make_parallel(3), draw(path)
    with torch.no_grad():
        wanted = ensemble(x)
        ensemble.weight[0] = math.nan
        torch.testing.assert_close(ensemble(x)[:, 1:], wanted[:, 1:])


def test_an_empty_batch(path):
    assert layers.Conv2D(2, 5, 3).make_parallel(3)(draw(path, 0)).shape == (0, 3, 5, 5, 4)
