"""No kernel trusts the shape of a weight, which code outside can replace."""

import pytest
import torch
from torch import nn

import alf_lite
from alf_lite.errors import InputError
from alf_lite.kernels import recurrent
from alf_lite.kernels.attention import multi_head
from alf_lite.kernels.conv import conv
from alf_lite.kernels.embedding import embedding

IMAGES, STEPS = torch.randn(4, 3, 2, 5, 5), torch.randn(4, 3, 4, 2)
# Each call, and the shapes of its weights for three members.
CALLS = {
    "conv": (lambda *w: conv(torch.conv2d, IMAGES, *w), [(3, 6, 2, 3, 3), (3, 6)]),
    "shared": (lambda *w: conv(torch.conv2d, IMAGES[:, :1].expand_as(IMAGES), *w), [(3, 6, 2, 3, 3), (3, 6)]),
    "transposed": (lambda *w: conv(torch.conv_transpose2d, IMAGES, *w), [(3, 2, 6, 3, 3), (3, 6)]),
    "embedding": (lambda w: embedding(torch.zeros(4, 3).long(), w, None, False), [(3, 6, 2)]),
    "cell": (lambda *w: recurrent.cell("gru", STEPS[:, :, 0], None, *w), [(3, 12, 2), (3, 12, 4), (3, 12), (3, 12)]),
    "sequence": (
        lambda *w: recurrent.sequence("lstm", STEPS.transpose(1, 2), None, w),
        [(3, 12, 2), (3, 12, 3), (3, 12), (3, 12)],
    ),
    "attention": (
        lambda *w: multi_head((STEPS, STEPS, STEPS), 1, w[:2], w[2:], [], 0.0),
        [(3, 6, 2), (3, 6), (3, 2, 2), (3, 2)],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_weight_of_the_wrong_shape_is_refused(name):
    call, shapes = CALLS[name]
    weights = [torch.randn(shape) for shape in shapes]
    call(*weights)
    for i, weight in enumerate(weights):
        wrong = [weight[0], weight[:1], torch.cat([weight, weight]), weight[None], weight.flatten()]
        if len(weights) > 1:
            wrong += [weight[:, :1], weight.transpose(0, 1)]
        for replaced in wrong:
            with pytest.raises(InputError, match="expected"):
                call(*weights[:i], replaced, *weights[i + 1 :])


def test_an_empty_batch_leaves_cumulative_statistics_alone():
    members = [nn.BatchNorm1d(2, momentum=None) for _ in range(3)]
    ensemble = alf_lite.stack(members)
    for batch in (5, 0, 4):
        x = torch.randn(batch, 3, 2)
        ensemble(x)
        for i, plain in enumerate(members):
            plain(x[:, i])
            torch.testing.assert_close(alf_lite.member(ensemble, i).state_dict(), plain.state_dict())
