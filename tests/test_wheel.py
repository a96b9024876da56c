"""The package as somebody gets it who has no checkout."""

import json
import shutil
import sys
from pathlib import Path

from conftest import ROOT, shell

from knreader.deploy.copies import PARTS


def test_the_wheel_asks_and_experiments_outside_the_checkout(tmp_path, monkeypatch):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in [*PARTS, "knreader", "setup.py", "settings.ini", "pyproject.toml", "MANIFEST.in"]:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    pip, alone = [sys.executable, "-m", "pip", "--disable-pip-version-check"], ["--no-deps", "--no-index"]
    built = shell(*pip, "wheel", *alone, "--no-build-isolation", "-w", "wheels", source)
    assert built.status == 0, built.err
    assert shell(*pip, "install", *alone, "--target", site, *Path("wheels").iterdir()).status == 0
    shutil.rmtree(source)
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert shell(sys.executable, "-c", "import knreader; print(knreader.__file__)").out.startswith(str(site))

    command = [sys.executable, site / "bin" / "knreader"]
    done = shell(*command, "ask", "-", "--question", "The ___ hid.", "--json", input="A fox saw a hen.")
    assert json.loads(done.out)["answer"] in ("fox", "hen")
    done = shell(*command, "notebooks", "mine", "--json")
    assert json.loads(done.out)["notebooks"] == len(list(ROOT.glob("nbs/**/*.ipynb"))) - len(
        list(ROOT.glob("nbs/**/.*/*"))
    )
    done = shell("papermill", "nbs/exp_facts.ipynb", "-p", "facts", "100", cwd="mine")
    assert done.status == 0 and Path("mine/runs/figures/facts.png").exists(), done.err
