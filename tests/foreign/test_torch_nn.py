"""Each stock module's kernel against ``torch.nn``."""

from functools import partial as P

import pytest
import torch
from torch import nn

from alf_lite import InputError, Shared, call_members, make_parallel, make_parallel_input, member, stack
from alf_lite.core.registry import STOCK_TYPES
from tests.by_member import TOLERANCE, Custom, N, assert_runs, distinct, path_of, randn

ACTIVATIONS = (
    "Identity ReLU ReLU6 LeakyReLU ELU SELU CELU GELU SiLU Mish Tanh Sigmoid Softplus Softsign Hardtanh Hardswish "
    "Hardsigmoid LogSigmoid Hardshrink Softshrink Tanhshrink PReLU"
)
IMAGE = {1: (3, 4, 7), 2: (3, 4, 6, 5), 3: (2, 4, 4, 5, 4)}
CASES = [(P(getattr(nn, name)), (3, 3)) for name in ACTIVATIONS.split()]
CASES += [
    (P(nn.Threshold, 0.1, 5.0, inplace=True), (3, 3)),
    (P(nn.ELU, 0.3, inplace=True), (3,)),
    (P(nn.RReLU, 0.2, 0.2), (3, 3)),
    (P(nn.PReLU, 4), IMAGE[2]),
    (P(nn.PReLU), (3,)),
    (P(nn.Linear, 3, 3), (3, 3)),
    (P(nn.Linear, 4, 1, bias=False), (2, 5, 3, 4)),
    (P(nn.Linear, 4, 2), (0, 4)),
    (P(nn.LayerNorm, 3), (3, 3)),
    (P(nn.LayerNorm, (6, 5), bias=False), IMAGE[2]),
    (P(nn.LayerNorm, 7, elementwise_affine=False), IMAGE[1]),
    (P(nn.RMSNorm, 3), (3, 3)),
    (P(nn.RMSNorm, (4, 7), eps=0.1, elementwise_affine=False), IMAGE[1]),
    (P(nn.GroupNorm, 2, 4), IMAGE[2]),
    (P(nn.GroupNorm, 1, 3, affine=False), (3, 3)),
    (P(nn.BatchNorm1d, 3), (3, 3)),
    (P(nn.BatchNorm1d, 4, momentum=None), IMAGE[1]),
    (P(nn.BatchNorm2d, 4, affine=False), IMAGE[2]),
    (P(nn.BatchNorm3d, 4, track_running_stats=False), IMAGE[3]),
    (P(nn.Softmax, 0), (3, 3)),
    (P(nn.LogSoftmax, 1), (3, 3, 3)),
    (P(nn.Softmin, -2), (3, 3)),
    (P(nn.GLU, 1), IMAGE[1]),
    (P(nn.Flatten), IMAGE[2]),
    (P(nn.Flatten, 0, 1), IMAGE[1]),
    (P(nn.Flatten, -2), IMAGE[2]),
    (P(nn.Unflatten, 1, (2, 2)), IMAGE[1]),
    (P(nn.Unflatten, 0, (2, 3)), (6, 2)),
    (P(nn.Dropout, 0.0), (3, 3)),
    (P(nn.AlphaDropout, 0.0), (3, 3)),
    (P(nn.LSTMCell, 3, 3), (3, 3)),
    (P(nn.GRUCell, 3, 2, bias=False), (3, 3)),
    (P(nn.MaxPool2d, 2, return_indices=True), IMAGE[2]),
    (P(nn.Conv2d, 4, 4, 2, padding="same", groups=4), IMAGE[2]),
    (P(nn.Conv2d, 4, 2, 3, padding=(1, 2), padding_mode="reflect"), IMAGE[2]),
    (P(nn.Conv1d, 4, 2, 3, padding="same", padding_mode="circular"), IMAGE[1]),
    (P(nn.Conv3d, 4, 2, 3, padding=1, padding_mode="replicate", bias=False), IMAGE[3]),
]
for dims, image in IMAGE.items():
    CASES += [
        (P(getattr(nn, f"Conv{dims}d"), 4, 6, 2, stride=2, padding=1, dilation=2, groups=2), image),
        (P(getattr(nn, f"ConvTranspose{dims}d"), 4, 2, 3, 2, 1, output_padding=1, groups=2, dilation=2), image),
        (P(getattr(nn, f"MaxPool{dims}d"), 2, ceil_mode=True), image),
        (P(getattr(nn, f"AvgPool{dims}d"), 3, 2, 1), image),
        (P(getattr(nn, f"AdaptiveMaxPool{dims}d"), 2), image),
        (P(getattr(nn, f"AdaptiveAvgPool{dims}d"), 3), image),
        (P(getattr(nn, f"LPPool{dims}d"), 2, 2), image),
        (P(getattr(nn, f"Dropout{dims}d"), 0.0), image),
    ]
NAMES = [build.func.__name__ for build, _ in CASES]


def test_every_kernel_has_a_case():
    assert {build.func for build, _ in CASES} | {nn.Sequential, nn.Embedding, nn.LSTM, nn.GRU} == set(STOCK_TYPES)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("build", "shape"), CASES, ids=NAMES)
def test_kernel_equals_torch(build, shape):
    assert_runs("kernel", build, randn(*shape))
    assert_runs("kernel", build, make_parallel_input(randn(*shape)[:, 0], N))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("build", "shape"), CASES, ids=NAMES)
def test_stock_module_inside_a_hand_written_one(build, shape):
    module = build()
    loops = isinstance(module, nn.RReLU)
    assert_runs("loop" if loops else "vmap", lambda: Custom(lambda m, x: m.part(x), part=build()), randn(*shape))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (P(nn.InstanceNorm2d, 4, affine=True, track_running_stats=True), IMAGE[2]),
        (P(nn.Upsample, scale_factor=2, mode="bilinear"), IMAGE[2]),
        (P(nn.PixelShuffle, 2), IMAGE[2]),
        (P(nn.ZeroPad2d, 1), IMAGE[2]),
        (P(nn.Softmax), IMAGE[1]),
        (P(nn.MaxPool2d, 2), IMAGE[1]),
    ],
)
def test_stock_module_that_no_kernel_takes(build, shape):
    assert_runs("vmap", build, randn(*shape))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"padding_idx": -1}, {"scale_grad_by_freq": True}])
def test_embedding(options):
    index = torch.randint(4, (5, N, 2))
    assert_runs("kernel", P(nn.Embedding, 4, 3, **options), index)
    assert_runs("vmap", lambda: Custom(lambda m, x: m.table(x), table=nn.Embedding(4, 3, **options)), index)


@pytest.mark.parametrize("options", [{"max_norm": 0.5}, {"max_norm": 0.5, "sparse": True}])
def test_embedding_that_writes_into_its_table(options):
    assert_runs("loop", P(nn.Embedding, 4, 3, **options), torch.randint(4, (5, N)))


@pytest.mark.parametrize("index", [4, -1])
@pytest.mark.parametrize("wrap", [lambda table: table, lambda table: Custom(lambda m, x: m.table(x), table=table)])
def test_index_past_the_table_is_an_error(index, wrap):
    with pytest.raises(IndexError):
        make_parallel(wrap(nn.Embedding(4, 3)), N)(torch.tensor([[0, index, 0]]))


@pytest.mark.parametrize("kind", [nn.Dropout, nn.AlphaDropout, nn.Dropout1d])
@pytest.mark.parametrize("wrap", [lambda drop: drop, lambda drop: Custom(lambda m, x: m.drop(x), drop=drop)])
def test_dropout_draws_for_each_member(kind, wrap):
    y = make_parallel(wrap(kind(0.5)), 2)(make_parallel_input(torch.ones(100, 50, 1), 2))
    assert (y[:, 0] == y[:, 1]).float().mean().item() == pytest.approx(0.5, abs=0.03)


def test_cells_take_a_state():
    assert_runs("kernel", P(nn.LSTMCell, 3, 2), randn(3, 3), (randn(3, 2), randn(3, 2)))
    assert_runs("kernel", P(nn.GRUCell, 3, 2), randn(3, 3), hx=randn(3, 2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    ("build", "path"),
    [
        (P(nn.LSTM, 3, 3), "kernel"),
        (P(nn.LSTM, 3, 2, 2, bias=False, bidirectional=True), "kernel"),
        (P(nn.GRU, 3, 3, 3), "kernel"),
        (P(nn.GRU, 3, 2, bidirectional=True), "kernel"),
        (P(nn.LSTM, 3, 4, proj_size=2), "loop"),
        (P(nn.RNN, 3, 2), "loop"),
    ],
)
def test_recurrent_modules_get_members_after_their_batch(build, path, batch_first):
    members = distinct(P(build, batch_first=batch_first))
    ensemble, axis = stack(members), 1 if batch_first else 2
    x = randn(5, 2, 3).movedim(1, axis)
    y, state = ensemble(x, hx=ensemble(x)[1])
    y.sin().sum().backward()
    assert path_of(ensemble).startswith(path)
    for i, plain in enumerate(members):
        own, own_state = plain(x.select(axis, i), plain(x.select(axis, i))[1])
        own.sin().sum().backward()
        got = tuple(part[:, :, i] for part in state) if isinstance(state, tuple) else state[:, :, i]
        torch.testing.assert_close((y.select(axis, i), got), (own, own_state), **TOLERANCE)
        grads = [p.grad[i] for p in ensemble.parameters()]
        torch.testing.assert_close(grads, [p.grad for p in plain.parameters()], **TOLERANCE)


@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_gets_members_after_its_batch(batch_first):
    members = distinct(P(nn.MultiheadAttention, 4, 2, batch_first=batch_first))
    axis = 1 if batch_first else 2
    x, causal = randn(3, 3, 4).movedim(1, axis), torch.ones(3, 3, dtype=torch.bool).triu(1)
    padding = torch.rand(3, N, 3) < torch.tensor([0, 0.5, 0.5])
    y, weights = stack(members)(x, x, value=x, key_padding_mask=padding, attn_mask=Shared(causal))
    for i, plain in enumerate(members):
        wanted = plain(*[x.select(axis, i)] * 3, key_padding_mask=padding[:, i], attn_mask=causal)
        torch.testing.assert_close((y.select(axis, i), weights[:, i]), wanted, **TOLERANCE)


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:enable_nested_tensor")
def test_time_major_transformer():
    members = distinct(P(nn.Transformer, 4, 2, 1, 1, 8, dropout=0.0))
    source, target = randn(5, 2, 4).movedim(1, 2), randn(3, 2, 4).movedim(1, 2)
    wanted = [plain(source[:, :, i], target[:, :, i]) for i, plain in enumerate(members)]
    torch.testing.assert_close(stack(members)(source, target), torch.stack(wanted, 2), **TOLERANCE)


def test_time_major_ensemble_of_ensembles():
    ensemble = make_parallel(make_parallel(nn.GRU(3, 2).double(), 2), N)
    x = torch.randn(5, 4, N, 2, 3, dtype=torch.float64)
    y, h = ensemble(x)
    torch.testing.assert_close((y[:, :, 2], h[:, :, 2]), member(ensemble, 2)(x[:, :, 2]))
    torch.testing.assert_close((y[:, :, 2, 1], h[:, :, 2, 1]), member(member(ensemble, 2), 1)(x[:, :, 2, 1]))
    torch.testing.assert_close(call_members(ensemble, [2], x[:, :, 2:])[0], y[:, :, 2:])


@pytest.mark.parametrize("shape", [(3, 5, 4), (3, 4)])
def test_recurrent_module_in_a_sequential_has_members_on_axis_1(shape):
    assert_runs("kernel", lambda: nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 2)), randn(*shape))


def test_time_major_error_shows_the_layout():
    with pytest.raises(InputError, match=r"\[T, B, 3, ...\].*\[5, 3, 2, 4\]"):
        make_parallel(nn.LSTM(4, 2), 3)(torch.ones(5, 3, 2, 4))


def test_sequential_fuses_without_changing_the_result():
    def build():
        steps = [nn.Linear(4, 3), nn.LayerNorm(3), nn.ReLU(True), nn.Tanh(), nn.Dropout(0), nn.Linear(3, 3)]
        return nn.Sequential(*steps, nn.ELU(0.5), nn.LayerNorm(3), nn.Linear(3, 2), nn.GELU("tanh"), nn.Identity())

    ensemble = assert_runs("kernel", build, randn(3, 4))
    x = randn(3, 4)
    assert len(ensemble) == 11
    torch.testing.assert_close(ensemble[6:](ensemble[5](ensemble[:5](x))), ensemble(x))


@pytest.mark.parametrize("scale", [lambda x: 1, lambda x: x.sum().item()])
def test_weights_are_flattened_for_cudnn_in_a_member_and_never_in_a_view(scale, monkeypatch):
    def forward(m, x):
        m.rnn.flatten_parameters()
        return m.rnn(x)[0] * scale(x)

    ensemble, flattened = make_parallel(lambda: Custom(forward, rnn=nn.GRU(4, 2)), N), []
    monkeypatch.setattr(nn.GRU, "flatten_parameters", lambda rnn: flattened.append(rnn))
    ensemble(torch.randn(3, N, 2, 4))
    assert not flattened
    assert [member(ensemble, 0).rnn] == flattened
