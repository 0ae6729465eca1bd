"""How the compiled kernels are cached and loaded, and what runs where they cannot be."""

import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import alf_lite
from alf_lite.kernels import linear
from alf_lite.kernels.cpu import loading, mlp

ROOT = Path(alf_lite.__file__).parents[1]
pytestmark = pytest.mark.skipif(loading.obstacle(mlp.KERNELS) is not None, reason="no compiled kernels here")


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def unloaded(monkeypatch, tmp_path):
    """As a new process with an empty cache, but with compiling replaced by the code that this one has."""
    assert loading.ready(mlp.KERNELS)
    code = {name: loading._cached(name) or loading._compile(name) for name in ("product", mlp.KERNELS)}
    compiled = []
    monkeypatch.setattr(loading, "_compile", lambda name: compiled.append(name) or code[name])
    monkeypatch.setattr(loading, "_loaded", {})
    monkeypatch.setattr(loading, "_failures", {})
    monkeypatch.setenv("ALF_LITE_CACHE", str(tmp_path / "cache"))
    return compiled


def restart():
    loading._loaded.clear()
    return loading.ready(mlp.KERNELS)


def test_the_first_use_compiles_and_says_so_in_one_line(unloaded, capsys):
    capsys.readouterr()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(loading.ready, [mlp.KERNELS] * 4))
    assert restart()
    assert unloaded == ["product", mlp.KERNELS]
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_an_upgrade_compiles_what_it_changed(unloaded, monkeypatch):
    assert restart()
    for changed, again in (("maths", [mlp.KERNELS]), ("vector", ["product", mlp.KERNELS]), ("mlp", [])):
        unloaded.clear()
        monkeypatch.setitem(loading._SOURCES, changed, loading._SOURCES[changed] + b"\n")
        assert restart()
        assert unloaded == again


def test_a_damaged_file_is_compiled_again(unloaded):
    assert restart()
    path = loading._path("product")
    path.write_bytes(path.read_bytes()[:-100])
    assert restart() and restart()
    assert unloaded == ["product", mlp.KERNELS, "product"]


def test_a_cache_that_cannot_be_written_is_done_without(unloaded, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert restart()


def test_a_reader_never_sees_half_a_file(unloaded):
    code = os.urandom(1 << 20)

    def write_and_read(_):
        loading._save("product", code)
        return loading._cached("product") == code

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(40)))
    assert len(list(loading._folder().iterdir())) == 1


def fail(*_):
    raise OSError("not here")


@pytest.mark.parametrize(
    "spoil, reason",
    [
        (lambda patch: patch.setattr(loading, "_PROCESSOR", "sve256"), "AVX2"),
        (lambda patch: patch.setattr(loading, "INSTRUCTIONS", "portable"), "ALF_LITE_KERNELS"),
        (lambda patch: patch.setattr(loading, "parallel_for", fail), "thread interface"),
        (lambda patch: patch.setitem(sys.modules, "numba", None), "Numba"),
        (lambda patch: patch.setattr(loading, "_compile", fail), "did not compile"),
    ],
)
@pytest.mark.filterwarnings("ignore:alf_lite uses torch's operators")
def test_the_portable_form_runs_where_kernels_cannot_load(unloaded, monkeypatch, spoil, reason):
    spoil(monkeypatch)
    members, x = [nn.Linear(4, 3) for _ in range(2)], torch.randn(5, 2, 4)
    ensemble = alf_lite.stack(members)
    torch.testing.assert_close(ensemble(x)[:, 1], members[1](x[:, 1]))
    assert not loading._loaded
    assert linear.back_end(ensemble.weight).startswith("portable: ") and reason in str(alf_lite.summary(ensemble, x))


def test_a_new_process_needs_no_numba_and_may_fork(tmp_path):
    assert loading.ready(mlp.KERNELS)
    install = shutil.copytree(ROOT / "alf_lite", tmp_path / "alf_lite", ignore=shutil.ignore_patterns("__pycache__"))
    files = sorted(install.rglob("*"))
    program = f"""
        import os, signal, sys
        sys.path.insert(0, {str(tmp_path)!r})
        sys.dont_write_bytecode = True
        import torch, alf_lite

        for name in ("sac_critic", "dynamics", "pixel_q", "recurrent", "temporal"):
            alf_lite.from_config([f"configs/{{name}}.gin"]).to("meta")
        ensemble = alf_lite.make_parallel(torch.nn.Linear(64, 64), 4)
        assert "llvmlite" not in sys.modules, "building a network loaded the kernels"
        assert "triton" not in sys.modules and "torch._dynamo" not in sys.modules, "it loaded a compiler"
        torch.set_num_threads(2)
        x = torch.randn(64, 4, 64)
        y = ensemble(x).tolist()
        assert "llvmlite" in sys.modules and "numba" not in sys.modules
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(ensemble(x).tolist() != y)
        sys.exit(os.wait()[1] != 0)
    """
    assert "compiling" not in python("-c", textwrap.dedent(program)).stderr
    assert sorted(install.rglob("*")) == files


def test_the_other_instruction_set():
    other = "avx2" if loading.INSTRUCTIONS == "avx512" else "avx512"
    files = map(str, Path(__file__).parent.glob("test_compiled_*.py"))
    done = python(
        "-m", "pytest", "-qx", "-p", "no:cacheprovider", *files, ALF_LITE_KERNELS=other, OMP_WAIT_POLICY="passive"
    )
    assert " passed" in done.stdout and " skipped" not in done.stdout
