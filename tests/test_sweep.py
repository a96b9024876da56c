"""Sweeps on a real scheduler and on a local cluster, all on loopback."""

import json
import os
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import pytest
from conftest import shell

from knreader.cloze.dataset import configure
from knreader.study import sweeps
from knreader.study.runs import Workspace
from knreader.study.sweeps import read_plan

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


def test_two_local_clusters_do_not_vie_for_a_port(recwarn):
    with sweeps.connect(None, 1) as one, sweeps.connect(None, 1) as other:
        servers = [client.cluster.scheduler.http_server for client in (one, other)]
        assert all(server.address == "127.0.0.1" and server.port != 8787 for server in servers)
    assert not [warning for warning in recwarn if "in use" in str(warning.message)]


def test_ctrl_c_gets_one_line():
    Path("plan.toml").write_text('preset = "smoke"\n[[runs]]\nmodel = "as-reader"\nbudget = 9_600_000\n')
    options = {"stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True, "start_new_session": True}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(["knreader", "sweep", "plan.toml"], **options) as process:
        assert any("to do" in line for line in process.stderr)
        time.sleep(1)  # the workers are starting, which is the worst moment
        os.killpg(process.pid, signal.SIGINT)  # to them too, as from a terminal
        err = process.communicate(timeout=100)[1]
    progress = ("Training smoke", "questions seen")  # a quick worker may have begun its run
    said = [line for line in err.splitlines() if line and not any(words in line for words in progress)]
    assert process.returncode == 130 and len(said) == 1 and said[0].startswith("knreader: stopped"), err


@pytest.mark.parametrize(("runs", "seeds"), [("gamma = 0.25", [1, 2, 3]), ("seed = [7, 8]", [7, 8])])
def test_a_plans_seeds_count_for_its_own_runs(runs, seeds):
    Path("plan.toml").write_text(f'preset = "smoke"\nseeds = 3\n[[runs]]\n{runs}\n')
    assert [config.seed for config in read_plan("plan.toml").runs] == seeds


def test_an_empty_grid_is_not_passed_over(cli):
    Path("plan.toml").write_text('preset = "smoke"\n[[runs]]\ngamma = 0.25\n[[runs]]\nhidden = []\n')
    assert cli("sweep", "plan.toml").refused("plan.toml", "hidden is empty")


def test_workers_are_counted_by_the_memory(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr("distributed.system.MEMORY_LIMIT", 16 * 10**9)
    assert sweeps._default_workers("cpu") == 8


@pytest.mark.parametrize(("limit", "warnings"), [(10**9, 1), (4 * 10**9, 0), (0, 0)])
def test_a_worker_with_little_memory_is_warned_of_when_it_joins(capsys, limit, warnings):
    workers = {}

    def ready():
        "Each time that the sweep looks, another worker has joined."
        workers[len(workers)] = {"memory_limit": limit}
        if len(workers) > 3:
            raise TimeoutError

    client = Mock(scheduler_info=lambda n_workers: {"workers": workers}, submit=Mock(return_value=Mock(done=ready)))
    with pytest.raises(TimeoutError):
        next(sweeps._outcomes(client, Workspace(Path()), {"run": configure("smoke")}, remote=True))
    assert capsys.readouterr().err.count("--memory-limit 0") == warnings
