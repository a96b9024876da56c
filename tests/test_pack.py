"""The pack for a GPU box, run where torch, numpy and safetensors are the only libraries."""

import json
import sys
from importlib.metadata import distribution
from pathlib import Path

from conftest import shell
from packaging.requirements import Requirement

from knreader.deploy.archive import publish_archive
from knreader.experiments.paper import BASELINE, HEADLINE, REWIRED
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
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # sums come out the same to the last bit only on equally many threads
    trained_here = json.loads(shell("knreader", "train", "--control", "rewired", "--json").out)
    (bare := tmp_path / "bare").mkdir()
    for name in ("torch", "numpy", "safetensors"):
        link_with_requirements(name, bare)
    monkeypatch.setenv("PYTHONPATH", str(bare))
    assert "No module named 'tqdm'" in shell(sys.executable, "-S", "-c", "import tqdm").err

    command = [sys.executable, "-S", "knreader-pack/run.py", "--device", "cpu", "--seeds", "1"]
    slices = [shell(*command, "--minutes", minutes, "--workers", n) for minutes, n in [(0, 1), (0, 1), (5, 2)]]
    assert [one.status for one in slices] == [3, 3, 0], slices
    assert "Passed" in slices[0].err and "Passed" not in slices[1].err and "Resuming" in slices[2].err

    Path("other.toml").write_text('preset = "smoke"\n[[runs]]\nfacts = 20')
    refused = shell(*command, "--plan", "other.toml")
    assert refused.status == 2 and "no data for a run" in refused.err

    publish_archive(Path("knreader-pack/out/results.zip"), home := tmp_path / "home")
    assert json.loads((home / "results/measured/speed_cpu.json").read_text())["bigru"]["ours_s"] > 0
    records = {record.name: record for record in map(read_record, home.glob("results/*.json"))}
    headline = {rows[task].config("smoke") for rows in (BASELINE, HEADLINE, REWIRED) for task in ("CN", "NE")}
    assert {record.config for record in records.values()} == headline and all(one.tested for one in records.values())
    there = records[trained_here["name"]]
    assert there.data["fingerprint"] == trained_here["data"]["fingerprint"]
    assert there.training["curve"] == trained_here["training"]["curve"]
