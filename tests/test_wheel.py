"""The package as somebody gets it who has no checkout."""

import json
import os
import shutil
import sys
from pathlib import Path

from conftest import ROOT, shell
from matplotlib.figure import Figure

from knreader.study.exhibits import Plot
from knreader.study.pack import PARTS


def colab_commands(source):
    "The commands of the notebook for pip alone, but for the download."
    cells = json.loads((ROOT / "nbs" / "colab.ipynb").read_text())["cells"]
    lines = [line.strip() for cell in cells if cell["cell_type"] == "code" for line in cell["source"]]
    commands = [line[1:].format(source=source) for line in lines if line.startswith(("!", "%pip"))]
    return [command for command in commands if "download" not in command]


def test_a_plot_is_shown_by_colabs_ipython(monkeypatch):
    def image(data=None, *, format=None, width=None, height=None, retina=False, metadata=None):  # 7.34 has no `alt`
        return data

    shown = []
    monkeypatch.setattr("IPython.display.Image", image)
    monkeypatch.setattr("IPython.display.display", lambda *things: shown.extend(things))
    Plot("empty", "Nothing", Figure((1, 1)), "")._ipython_display_()
    assert shown[0].startswith(b"\x89PNG")


def test_pip_alone_installs_what_asks_and_experiments_outside_the_checkout(tmp_path, monkeypatch):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in [*PARTS, "knreader", "setup.py", "settings.ini", "pyproject.toml", "MANIFEST.in"]:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    install, *commands = colab_commands(source)
    alone = f"--disable-pip-version-check --no-deps --no-index --no-build-isolation --target '{site}'"
    done = shell("sh", "-c", f"'{sys.executable}' -m {install} {alone}")  # which builds the wheel
    assert done.status == 0, done.err
    shutil.rmtree(source)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("PATH", str(site / "bin"), prepend=os.pathsep)
    assert shell(sys.executable, "-c", "import knreader; print(knreader.__file__)").out.startswith(str(site))

    done = shell("knreader", "ask", "-", "--question", "The ___ hid.", "--json", input="A fox saw a hen.")
    assert json.loads(done.out)["answer"] in ("fox", "hen")
    for command in commands:
        done = shell("sh", "-c", command)
        assert done.status == 0, done.err
    ours = [path for path in ROOT.glob("nbs/**/*.ipynb") if not path.parent.name.startswith(".")]
    assert len(list(Path("study/nbs").rglob("*.ipynb"))) == len(ours) and Path("study/runs/figures/facts.png").exists()
