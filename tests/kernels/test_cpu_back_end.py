"""The CPU matrix product keeps float32 accuracy, and leaves torch's settings as it found them."""

import threading

import pytest
import torch

from alf_lite import layers
from alf_lite.kernels import cpu

SETTING = torch.backends.mkldnn.matmul


@pytest.fixture(autouse=True)
def default_settings():
    yield
    torch.backends.fp32_precision = SETTING.fp32_precision = "none"
    cpu._onednn_is_exact.cache_clear()


@pytest.fixture
def switched(monkeypatch):
    """Takes the oneDNN route whatever the CPU is."""
    monkeypatch.setattr(cpu, "uses_onednn", lambda: True)


def large():
    return torch.randn(4, 128, 96), torch.randn(4, 96, 160)


@pytest.mark.parametrize("rows, inner, columns", [(128, 96, 160), (128, 1, 160), (128, 96, 1), (1, 96, 1), (3, 5, 7)])
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_the_product_has_float32_accuracy(rows, inner, columns, transposed):
    a = torch.randn(4, inner, rows).mT if "a" in transposed else torch.randn(4, rows, inner)
    b = torch.randn(4, columns, inner).mT if "b" in transposed else torch.randn(4, inner, columns)
    out = torch.empty(4, rows, columns)
    cpu.matmul(a, b, out)
    for product in (cpu.matmul(a, b), out):
        assert product.is_contiguous()
        torch.testing.assert_close(product.double(), a.double() @ b.double(), rtol=0, atol=5e-5)


@pytest.mark.parametrize("setting", ["none", "ieee", "tf32", "bf16"])
def test_the_users_setting_is_restored(switched, setting):
    SETTING.fp32_precision = setting
    cpu.matmul(*large())
    assert SETTING.fp32_precision == setting


def test_an_inherited_setting_stays_inherited(switched):
    torch.backends.fp32_precision = "ieee"
    cpu.matmul(*large())
    torch.backends.fp32_precision = "tf32"
    assert SETTING.fp32_precision == "tf32"


def test_the_setting_is_restored_after_an_error(switched):
    with pytest.raises(RuntimeError):
        cpu.matmul(torch.randn(4, 128, 96), torch.randn(4, 95, 160))
    assert SETTING.fp32_precision == "none"
    assert torch.get_float32_matmul_precision() == "highest"


def test_threads_get_right_results_and_leave_the_setting():
    ensemble, x = layers.FC(128, 128, torch.relu).make_parallel(4), torch.randn(128, 4, 128)
    wanted, results = ensemble(x), []
    threads = [threading.Thread(target=lambda: results.extend(ensemble(x) for _ in range(30))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 90
    assert all(torch.equal(result, wanted) for result in results)
    assert SETTING.fp32_precision == "none"


def test_one_thread_leaving_does_not_end_the_switch_for_another():
    with cpu._onednn:
        with cpu._onednn:
            pass
        assert SETTING.fp32_precision == "bf16"
    assert SETTING.fp32_precision == "none"


@pytest.mark.parametrize("features", [{"avx512_bf16": True, "amx_bf16": True}, {"avx2": True}, {"bf16": True}])
def test_other_processors_do_not_switch(monkeypatch, features):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    cpu._onednn_is_exact.cache_clear()
    assert not cpu.uses_onednn()


def test_a_product_that_loses_accuracy_is_refused(monkeypatch):
    def lossy(a, b):
        return torch.bmm(a.bfloat16(), b.bfloat16()).float() if a.dtype == torch.float32 else torch.bmm(a, b)

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(torch.Tensor, "__matmul__", lossy)
    cpu._onednn_is_exact.cache_clear()
    assert not cpu.uses_onednn()


def test_turning_onednn_off_is_respected(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not cpu.uses_onednn()


def test_the_accuracy_check_draws_no_global_random_numbers():
    cpu._onednn_is_exact.cache_clear()
    state = torch.get_rng_state()
    cpu.uses_onednn()
    assert torch.equal(torch.get_rng_state(), state)
