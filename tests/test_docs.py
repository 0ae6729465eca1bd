"""Every code block of the manual runs, its links lead somewhere, and the reference is up to date."""

import os
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    """A ``gin`` block that starts with ``# name.gin`` is saved under that name. ``pycon`` blocks are doctests."""
    for library in re.findall(r"^from (stable_baselines3|torchrl)\b", page.read_text(encoding="utf-8"), re.MULTILINE):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    script = types.ModuleType(f"manual_{page.stem}".replace("-", "_"))
    monkeypatch.setitem(sys.modules, script.__name__, script)
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        assert language in ("python", "gin", "sh", "console", "text", "pycon")
        if language == "python":
            exec(compile(code, str(page), "exec"), vars(script))
        elif language == "gin":
            Path(re.match(r"# (\S+\.gin)\n", code)[1]).write_text(code, encoding="utf-8")
        elif language == "sh":
            subprocess.run(["bash", "-ec", code], check=True, timeout=300)
        elif language == "console":  # commands for a checkout, which set up an environment and run for minutes
            for command in re.findall(r"^(scripts/\w+|\.ci/run)", code, re.MULTILINE):
                assert os.access(ROOT / command, os.X_OK)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"`[^`]*`", "", text))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_matches_the_docstrings():
    render = runpy.run_path(str(ROOT / "scripts" / "reference.py"))["render"]
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == render(), "run scripts/reference.py"
