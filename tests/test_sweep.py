"""Sweeps on a real scheduler and on a local cluster, all on loopback."""

import json
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from conftest import shell

from knreader.cloze.config import configure
from knreader.experiments.plans import read_plan
from knreader.runs.workspace import Workspace

PLAN = 'preset = "smoke"\n[[runs]]\nseed = [1, 2, 3]\nbudget = 9600\nvalidate_every = 960\n'


@pytest.fixture
def start():
    "Start a program, which is killed when the test ends."
    with ExitStack() as stack:

        def run(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL, **options))
            stack.callback(process.kill)
            return process

        yield run


def wait_for(found):
    deadline = time.monotonic() + 200
    while not found():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_sweep_survives_a_killed_worker(start):
    Path("plan.toml").write_text(PLAN)
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    start("dask", "scheduler", *local, "--port", "0", "--scheduler-file", "scheduler.json")
    wait_for(lambda: Path("scheduler.json").exists() and Path("scheduler.json").read_text().endswith("}"))
    address = json.loads(Path("scheduler.json").read_text())["address"]
    workers = []
    for home in (Path("one"), Path("two")):  # each has a folder of its own, as on another machine
        home.mkdir()
        workers.append(start("dask", "worker", address, *local, "--no-nanny", "--nthreads", "1", cwd=home))
    sweep = start("knreader", "sweep", "plan.toml", "--scheduler", address, "--json", stdout=subprocess.PIPE)

    wait_for(lambda: len(list(Path().glob("*/runs/*/resume.safetensors"))) == 2)  # both are inside a run
    workers[0].kill()
    assert json.loads(sweep.communicate(timeout=300)[0]) == {"skipped": 0, "finished": 3, "failed": {}}
    assert [path.name for path in Path("runs").glob("*/*")] == ["record.json"] * 3
    again = shell("knreader", "sweep", "plan.toml", "--scheduler", address, "--json")
    assert json.loads(again.out) == {"skipped": 3, "finished": 0, "failed": {}}


def test_a_failed_run_does_not_stop_the_others():
    Path("plan.toml").write_text('preset = "smoke"\n[[runs]]\nseed = [1, 2]\n')
    Path("runs").mkdir()
    Path("runs", Workspace(Path()).name(configure("smoke", seed=1))).write_text("A file where the run's folder goes.")
    status, out, err = shell("knreader", "sweep", "plan.toml", "--workers", 1, "--json")
    found = json.loads(out)
    assert (status, found["finished"], len(found["failed"])) == (1, 1, 1) and " left." in err, err


@pytest.mark.parametrize("preset", ["cpu", "paper"])
def test_a_shipped_plan_does_seed_1_of_everything_first(preset):
    seeds = [config.seed for config in read_plan(preset).runs]
    assert seeds == sorted(seeds) and seeds.count(1) == seeds.count(3) > 26 and seeds.count(5) == 6
