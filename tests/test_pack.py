"""The pack for a GPU box, run where torch, numpy and safetensors are the only libraries."""

import json
import math
import os
import shutil
import signal
import sys
import zipfile
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from conftest import ROOT, shell
from packaging.requirements import Requirement

from knreader.core.files import InputError, write_json
from knreader.core.settings import machine
from knreader.study import pack
from knreader.study.pack import checks_for, publish_archive, write_archive
from knreader.study.papers import BASELINE, HEADLINE, REWIRED
from knreader.study.runs import read_record
from knreader.study.sweeps import read_plan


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
    paused = [shell(*command, "--minutes", 0, "--workers", workers) for workers in (1, 1, 1, 2)]
    assert [(one.status, one.err.count("Passed")) for one in paused] == [(3, 1), (3, 1), (3, 1), (3, 0)], paused
    last = shell(*command, "--workers", 2)
    assert last.status == 0 and last.err.count("Resuming") == 2, last.err

    for plan, cause in {"[[runs]]\nfacts = 20": "no data for a run", 'experiments = ["facts"]': "[[runs]]"}.items():
        Path("other.toml").write_text(f'preset = "smoke"\n{plan}')
        refused = shell(*command, "--plan", "other.toml")
        assert refused.status == 2 and cause in refused.err and "Traceback" not in refused.err

    with pytest.raises(InputError, match="made on the sample"):
        publish_archive(archive := Path("knreader-pack/out/results.zip"), home := tmp_path / "home")
    assert not home.exists()
    shutil.unpack_archive(archive, home)
    assert json.loads((home / "results/measured/speed_cpu.json").read_text())["bigru"]["ours_s"] > 0
    records = {record.name: record for record in map(read_record, home.glob("results/*.json"))}
    headline = {rows[task].config("smoke") for rows in (BASELINE, HEADLINE, REWIRED) for task in ("CN", "NE")}
    others = {record.config for record in records.values()} - headline
    assert len(records) == 10 and all(one.tested for one in records.values())
    assert {(one.task, one.pooling) for one in others} == {("CN", "normalised")}
    assert {(one.model, one.weighting, one.start, one.control) for one in others} == {
        ("as-reader", "none", "sum", "none"),
        ("as-reader", "learned", "sum", "none"),
        ("knreader", "none", "sum", "none"),
        ("knreader", "none", "sum", "rewired"),
    }
    there = records[trained_here["name"]]
    assert there.data["fingerprint"] == trained_here["data"]["fingerprint"]
    assert there.training["curve"] == trained_here["training"]["curve"]


def test_it_goes_on_in_a_folder_that_has_been_checked_and_archives_each_run(cli, monkeypatch):
    cli("pack", "-o", "pack.tar.xz")
    shutil.unpack_archive("pack.tar.xz")
    cpu, out = torch.device("cpu"), Path("knreader-pack/out")
    passed = [check.__name__ for check in checks_for(cpu)]
    write_json(out / "checks.json", {"version": 1, "machine": machine(cpu), "passed": passed})
    write_json(speed := out / "results/measured/speed_cpu.json", {"data": "stand-in"})
    run = partial(pack.main, out.parent)
    assert run(["--device", "cpu", "--seeds", "0"]) == 0 and not (out / "runs").exists()
    assert json.loads(speed.read_text()) == {"data": "stand-in"}

    archived, train = [], pack.Workspace.train

    def watched(*arguments):
        with zipfile.ZipFile(out / "results.zip") as archive:
            archived.append(sum("smoke" in name for name in archive.namelist()))
        return train(*arguments)

    monkeypatch.setattr(pack.Workspace, "train", watched)
    Path("two.toml").write_text('preset = "smoke"\n[[runs]]\nbudget = 32\nseed = [1, 2]')
    assert run(["--device", "cpu", "--plan", "two.toml"]) == 0 and archived == [0, 1]


def killed_unless_in(process, run, is_first):
    if os.getpid() != process:
        os.kill(os.getpid(), signal.SIGKILL)
    return f"{run} done"


def test_after_a_killed_worker_fewer_go_on(capsys):
    assert pack._train(partial(killed_unless_in, os.getpid()), ["a", "b"], 2) == ["a done", "b done"]
    assert "Going on with 1 at a time" in capsys.readouterr().err


def test_the_normalised_reading_comes_last_and_needs_no_more_data():
    runs = [config for config in read_plan("gpu").runs if config.seed == 1]
    assert [config.pooling for config in runs] == ["logits"] * 6 + ["normalised"] * 4
    assert set(map(pack.data_key, runs[6:])) < set(map(pack.data_key, runs[:6]))


def test_a_folder_that_is_no_pack_is_refused(capsys):
    assert pack.main(Path("nowhere"), ["--device", "cpu"]) == 2
    assert "plan.toml: No such file" in capsys.readouterr().err


def test_a_failed_check_is_tried_again_and_keeps_other_devices_out(monkeypatch):
    flaky, sound = Mock(side_effect=[AssertionError("off by one"), None, None]), Mock()

    def failures(card):
        monkeypatch.setattr(pack, "machine", lambda device: {"device": card})
        trials = {"learns_and_moves": flaky, "matches_plain_reader": sound}
        return pack._try_out(trials, Path(), torch.device("cpu"), halfway=math.inf)

    assert failures("one") == ["learns_and_moves"]
    assert json.loads(Path("checks.json").read_text())["failed"] == {"learns_and_moves": "AssertionError: off by one"}
    with pytest.raises(InputError, match="failed a check"):
        failures("another")
    assert failures("one") == [] and (flaky.call_count, sound.call_count) == (2, 1)
    assert failures("another") == [] and (flaky.call_count, sound.call_count) == (3, 2)


def test_a_pause_between_two_checks_forgets_no_failure():
    cpu, failed = torch.device("cpu"), dict.fromkeys(["matches_plain_reader", "learns_and_moves"], "out of memory")
    write_json(Path("checks.json"), {"version": 1, "machine": machine(cpu), "passed": [], "failed": failed})
    with pytest.raises(pack.Paused):
        pack._try_out(dict.fromkeys(failed, Mock()), Path(), cpu, halfway=-math.inf)
    with pytest.raises(InputError, match="failed the check learns_and_moves,"):
        publish_archive(Path("results.zip"), Path("home"))


def test_only_real_results_that_fit_are_published():
    path, out, home = min(ROOT.glob("results/*.json")), Path("out"), Path("home")
    record = json.loads(path.read_text())
    with pytest.raises(InputError, match="not the results"):
        publish_archive(path, home)

    on_sample = record | {"name": "left-out", "data": record["data"] | {"kind": "sample"}}
    write_json(out / "checks.json", {"failed": {}})
    write_json(out / "results" / path.name, record)
    write_json(out / "results/left-out.json", on_sample)
    write_json(out / "results/measured/speed_cpu.json", {"data": "synthetic"})
    write_json(out / "results/measured/speed_cuda.json", {"data": "stand-in"})
    published = {f"results/{path.name}", "results/measured/speed_cuda.json"}
    assert set(publish_archive(write_archive(out), home)) == published

    write_json(out / "results" / path.name, record | {"machine": {}})
    assert publish_archive(write_archive(out), home) == []
    write_json(out / "results/other.json", record | {"name": "other"})
    with pytest.raises(InputError, match="one run on different data"):
        publish_archive(write_archive(out), home)
    assert [json.loads(one.read_text()) for one in home.glob("results/*.json")] == [record]
