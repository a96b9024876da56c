"""The pack for a GPU box, run where torch, numpy and safetensors are the only libraries."""

import json
import sys
from importlib.metadata import distribution
from pathlib import Path

from conftest import shell
from packaging.requirements import Requirement

from knreader.runs.records import read_record


def link_with_requirements(name, folder):
    found = distribution(name)
    for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
        if not (folder / top).exists():
            (folder / top).symlink_to(found.locate_file(top))
    for needed in map(Requirement, found.requires or []):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            link_with_requirements(needed.name, folder)


def test_it_runs_to_the_end_in_slices(cli, tmp_path, monkeypatch):
    assert cli("pack", "-o", "pack.tar.xz").status == 0 and shell("tar", "xf", "pack.tar.xz").status == 0
    trained_here = json.loads(cli("train", "--model", "as-reader", "--json").out)
    (bare := tmp_path / "bare").mkdir()
    for name in ("torch", "numpy", "safetensors"):
        link_with_requirements(name, bare)
    monkeypatch.setenv("PYTHONPATH", str(bare))
    assert "No module named 'tqdm'" in shell(sys.executable, "-S", "-c", "import tqdm").err

    command = [sys.executable, "-S", "knreader-pack/run.py", "--device", "cpu", "--seeds", "1"]
    slices = [shell(*command, "--minutes", minutes) for minutes in (0, 0, 5)]
    assert [one.status for one in slices] == [3, 3, 0], slices
    assert "Passed" in slices[0].err and "Passed" not in slices[1].err and "Resuming" in slices[2].err

    results = Path("knreader-pack/out/results")
    assert json.loads((results / "measured/speed_cpu.json").read_text())["bigru"]["ours_s"] > 0
    baseline, knreader = map(read_record, sorted(results.glob("*.json")))
    assert knreader.config.facts == 50 and "test" in knreader.scores
    assert baseline.training["curve"] == trained_here["training"]["curve"]
