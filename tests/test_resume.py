"""A run that is killed carries on, and ends as if it never had been."""

import json
import subprocess
import time
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from knreader.cloze import training
from knreader.cloze.dataset import configure
from knreader.cloze.prepare import prepare
from knreader.core.cache import load_arrays

TRAIN = ["train", "--budget", "6400", "--validate-every", "1280", "--json"]


def test_a_killed_run_ends_with_the_same_weights(cli, monkeypatch, tmp_path):
    process = subprocess.Popen(["knreader", *TRAIN], stderr=subprocess.DEVNULL)
    while process.poll() is None and not list(Path("runs").glob("*/resume.safetensors")):
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -9

    resumed = cli(*TRAIN)
    assert "Resuming after" in resumed.err
    again = cli(*TRAIN)
    assert again.out == resumed.out and "Training" not in again.err

    (tmp_path / "whole").mkdir()
    monkeypatch.chdir(tmp_path / "whole")
    whole = json.loads(cli(*TRAIN).out)
    assert whole["training"]["curve"] == json.loads(resumed.out)["training"]["curve"]
    checkpoint = Path("runs", whole["name"], "model.safetensors")
    assert checkpoint.read_bytes() == (tmp_path / checkpoint).read_bytes()


def test_it_saves_at_least_once_a_minute(monkeypatch):
    clock, saves = count(step=7), [0]  # every step takes seven seconds
    monkeypatch.setattr(training, "time", SimpleNamespace(monotonic=clock.__next__))
    monkeypatch.setattr(training, "save_state", lambda *arguments: saves.append(arguments[-1]["seconds"]))
    config = configure("smoke", validate_every=640)
    training.fit(config, prepare(config), torch.device("cpu"), Path("resume.safetensors"))
    assert saves[-1] >= 140 and max(later - earlier for earlier, later in pairwise(saves)) < 60


def test_it_starts_again_if_the_prepared_data_changed(capsys):
    config, where = configure("smoke"), (torch.device("cpu"), Path("resume.safetensors"))
    with pytest.raises(training.Paused):
        training.fit(config, prepare(config), *where, deadline=0)
    training.fit(config, prepare(replace(config, facts=10)), *where)
    assert "changed since; starting this run again" in capsys.readouterr().err


def test_frozen_word_vectors_stay_frozen_when_a_run_resumes():
    config = configure("smoke", budget=192, validate_every=192, freeze=0.5)
    dataset, cpu, resume = prepare(config), torch.device("cpu"), Path("resume.safetensors")
    tables = []
    for _ in range(6):  # one step each
        with pytest.raises(training.Paused):
            training.fit(config, dataset, cpu, resume, deadline=0)
        tables.append(load_arrays(resume)["weights/embedding"])
    assert [(earlier != later).any() for earlier, later in pairwise(tables)] == [True, True, False, False, False]
    resumed, straight = (training.fit(config, dataset, cpu, path)[0].reader.state_dict() for path in (resume, None))
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)
