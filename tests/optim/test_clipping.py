"""``clip_grad_norm_`` against torch's on each member."""

import math

import pytest
import torch
from torch import nn

from alf_lite import clip_grad_norm_, layers, make_parallel, member
from alf_lite.optim import clipping


def test_by_each_members_own_norm():
    ensemble = make_parallel(nn.Linear(2, 1, bias=False), 2)
    assert clip_grad_norm_(ensemble=ensemble, max_norm=1).tolist() == [0, 0]
    ensemble.weight.grad = torch.tensor([[[3.0, 4.0]], [[0.3, 0.4]]])
    assert clip_grad_norm_(ensemble, 1).tolist() == pytest.approx([5, 0.5])
    assert ensemble.weight.grad.flatten().tolist() == pytest.approx([0.6, 0.8, 0.3, 0.4])
    assert clip_grad_norm_(ensemble, torch.tensor([1, 0.2]), math.inf).tolist() == pytest.approx([0.8, 0.4])
    assert ensemble.weight.grad.flatten().tolist() == pytest.approx([0.6, 0.8, 0.15, 0.2], abs=1e-5)


def test_a_sparse_embedding():
    ensemble = make_parallel(nn.Embedding(3, 1, sparse=True), 2)
    ensemble(torch.tensor([[0, 1], [0, 2]])).sum().backward()
    assert clip_grad_norm_(ensemble, 1).tolist() == pytest.approx([2, 2**0.5])


FORMS = {
    "ensembles": lambda a, b: [a, b],
    "parameters": lambda a, b: (p for module in (a, b) for p in module.parameters()),
    "both, with repeats": lambda a, b: (a, *b.parameters(), a.weight),
    "a holder": lambda a, b: nn.ModuleDict({"actor": a, "squash": nn.Tanh(), "critic": nn.Sequential(b)}),
}


@pytest.mark.parametrize("joined", [0, 1000])
@pytest.mark.parametrize("order", [1, 2, math.inf])
@pytest.mark.parametrize("form", FORMS)
def test_several_ensembles_have_one_norm_for_each_member(form, order, joined, monkeypatch):
    monkeypatch.setattr(clipping, "_WORTH_JOINING", joined)
    ensembles = make_parallel(nn.Linear(4, 2), 3), make_parallel(nn.Conv1d(2, 2, 2), 3).double()
    stacked = [p for ensemble in ensembles for p in ensemble.parameters()]
    members = [[p for ensemble in ensembles for p in member(ensemble, i).parameters()] for i in range(3)]
    for whole, *rows in zip(stacked, *members, strict=True):
        whole.grad = torch.randn_like(whole)
        for row, grad in zip(rows, whole.grad, strict=True):
            row.grad = grad.clone()
    norms = clip_grad_norm_(FORMS[form](*ensembles), [0.1, 1.0, 100.0], order)
    for i, limit in enumerate([0.1, 1.0, 100.0]):
        assert norms[i].item() == pytest.approx(nn.utils.clip_grad_norm_(members[i], limit, order).item())
        torch.testing.assert_close([p.grad[i] for p in stacked], [p.grad for p in members[i]], rtol=1e-5, atol=1e-7)


def test_an_ensemble_without_parameters():
    assert clip_grad_norm_(make_parallel(nn.Tanh(), 2), 1).tolist() == [0, 0]


def unstacked(ensemble):
    ensemble.bias.data = torch.zeros(6)
    return ensemble


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda e: clip_grad_norm_(e, [1, 2]), ValueError, "max_norm has 2 values for 3 members"),
        (lambda e: clip_grad_norm_(e, torch.ones(2, device="meta")), ValueError, r"max_norm is \[2\] for 3"),
        (lambda e: clip_grad_norm_(e, -1), ValueError, "max_norm must be at least 0"),
        (lambda e: clip_grad_norm_(e, math.nan), ValueError, "max_norm must be at least 0"),
        (lambda e: clip_grad_norm_(e, 1, 0), ValueError, "norm_type must be above 0"),
        (lambda e: clip_grad_norm_([], 1), ValueError, "got no parameters"),
        (lambda e: clip_grad_norm_([e, 3], 1), TypeError, "expected an ensemble, got a int"),
        (lambda e: clip_grad_norm_([e, make_parallel(nn.Linear(1, 1), 2)], 1), ValueError, r"\[\[2\], \[3\]\]"),
        (lambda e: clip_grad_norm_([e, nn.Linear(3, 3)], 1), TypeError, "expected an ensemble, got a plain Linear"),
        (lambda e: clip_grad_norm_(nn.Sequential(nn.Linear(3, 3), layers.Replicate(3), e), 1), TypeError, "a plain"),
        (lambda e: clip_grad_norm_(unstacked(e), 1), ValueError, r"must be \[3, ...\], but 'bias' is \[6\]"),
    ],
)
def test_a_mistake_changes_nothing(mistake, error, message):
    ensemble = make_parallel(nn.Linear(3, 2), 3)
    ensemble.weight.grad = torch.ones(3, 2, 3)
    with pytest.raises(error, match=message):
        mistake(ensemble)
    assert (ensemble.weight.grad == 1).all()
