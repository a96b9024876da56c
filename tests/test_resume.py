"""A run that is killed carries on, and ends as if it never had been."""

import json
import subprocess
import time
from pathlib import Path

TRAIN = ["train", "--budget", "12800", "--validate-every", "1280", "--json"]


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
