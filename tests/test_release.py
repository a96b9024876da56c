"""Programs, notebooks, records and checkpoints of release 0.1 (commit ffc77ea) still work.

`release/` holds what that release made: its exported names with their arguments, its notebooks, and a few smoke runs.
With KNREADER_TEST_RELEASE=1, all of its notebooks are run, and not just two.
"""

import inspect
import json
import os
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, needs_spacy, shell

from knreader.compat import _RENAMED
from knreader.data.sources import SAMPLE
from knreader.runs.records import read_record, record_to_json, run_name

RELEASE = ROOT / "tests" / "release"
NAMES = json.loads((RELEASE / "names.json").read_text())  # a colon marks a keyword-only argument, and = a default
CPU, DEV = torch.device("cpu"), SAMPLE / "choice" / "sample.dev.tsv"


def old(module):
    return import_module(f"knreader.{module}")


def assert_takes(function, arguments):
    "Each argument has its old place and name, and those that had a default can be left out."
    signature, places = inspect.signature(function), []
    takes_both_names = getattr(function.__init__ if inspect.isclass(function) else function, "__wrapped__", None)
    for argument in arguments.split():
        name = argument.strip("*:=")
        name = _RENAMED[name] if takes_both_names and name not in signature.parameters else name
        assert name in signature.parameters, f"{function} lacks {argument}"
        assert not argument.endswith("=") or signature.parameters[name].default is not inspect.Parameter.empty
        places += [] if argument.startswith((":", "**")) else [name]
    assert list(signature.parameters)[: len(places)] == places
    for new in list(signature.parameters.values())[len(arguments.split()) :]:
        assert new.default is not new.empty or new.kind in (new.VAR_KEYWORD, new.VAR_POSITIONAL)


@pytest.mark.parametrize("module", NAMES)
def test_every_name_is_there_with_its_arguments(module):
    scope = {}
    exec(f"from {module} import *", scope)
    for name, arguments in NAMES[module].items():
        owner, _, attribute = name.partition(".")
        found = scope[owner]
        if attribute and attribute not in getattr(found, "__dataclass_fields__", ()):
            found = getattr(found, attribute)
        if arguments is not None:
            assert_takes(found, arguments)


def test_old_keywords_and_attributes_reach_the_new_ones():
    scores = old("study.records").Scores("", [], [], [], {}, marks={"rare": 1}, chances=2)
    assert (scores.marks, scores.flags, scores.chances) == ({"rare": 1}, {"rare": 1}, 2)
    results = old("study.results").load_results(ROOT / "results", "cpu")
    lists, row = old("study.experiments"), old("study.experiments").BASELINE["CN"]
    assert len(results.runs(row=row)) == len(lists.runs_of(rows=[row], preset="cpu")) == 5
    assert len(lists.runs_of([row for one in lists.EXPERIMENTS.values() for row in one.rows], "cpu")) == 111
    tables = [
        one for one in old("study.report").exhibits(ROOT, results) if isinstance(one, old("study.exhibits").Table)
    ]
    assert {"verdicts", "seeds", "books_test", "shipped", "speed_bigru"} <= {table.name for table in tables}


def test_the_old_imports_work_in_a_fresh_process():
    program = "from knreader.study import sweeps; import knreader.data.files as f, knreader.speed.box; f.read_text"
    assert shell(sys.executable, "-c", f"{program}; sweeps.sweep; knreader.speed.box.main").status == 0
    assert "No module named" in shell(sys.executable, "-c", "import knreader.study.nothing").err


def test_records_open_whole_and_keep_their_names():
    for path in [*RELEASE.glob("runs/*/record.json"), *ROOT.glob("results/*.json")]:
        record, stored = read_record(path), json.loads(path.read_text())
        again = record_to_json(record)
        assert stored["config"].items() <= again["config"].items() and again | {"config": stored["config"]} == stored
        assert run_name(record.config, record.data["origins"]) == record.name


def stored_run(model):
    [folder] = RELEASE.glob(f"runs/*-{model}-*")
    return str(folder), read_record(folder / "record.json")


def test_a_cloze_checkpoint_answers_as_its_record_says(cli):
    folder, record = stored_run("knreader")
    assert cli("build", SAMPLE / "test" / "The_Bear_and_the_Bell.txt", "-o", "test.txt").status == 0
    found = json.loads(cli("evaluate", "test.txt", "--model", folder, "--json").out)
    assert [row["prediction"] == row["answer"] for row in found["rows"]] == record.scores["test"].right["full"].tolist()
    before = old("cloze.evaluation").evaluate(Path("test.txt"), folder)
    assert before == {key: found[key] for key in ("questions", "accuracy", "predictions")}
    assert old("cloze.evaluation").find_reader(folder).reader.config == record.config


@needs_spacy
@pytest.mark.parametrize("model", ["as-rte", "pretrained"])
def test_a_multiple_choice_checkpoint_answers_as_its_record_says(cli, model):
    folder, record = stored_run(model)
    found = json.loads(cli("evaluate", DEV, "--model", folder, "--json").out)
    assert [row["prediction"] == row["answer"] for row in found["rows"]] == record.scores["valid"].right[
        "full"
    ].tolist()
    judge = old("pretrained.entailment").find_judge(folder, CPU)
    before = old("mctest.evaluation").evaluate(DEV, "as-rte" if judge else folder, CPU, judge and judge.read)
    assert before["predictions"] == found["predictions"] and bool(judge) == (model == "pretrained")
    assert not judge or sorted([judge.label, *judge.others]) == [0, 1]  # the two labels of the stand-in model


@pytest.mark.parametrize("model", ["knreader", "window-distance", pytest.param("as-rte", marks=needs_spacy)])
def test_a_smoke_run_repeats_that_of_the_release(model):
    _, before = stored_run(model)
    now = old("study.workspace").Workspace(Path(), test=True).run(before.config)
    assert now.name == before.name and now.scores["test"].fingerprint == before.scores["test"].fingerprint
    losses = [[point["loss"] for point in one.training.get("curve", [])] for one in (now, before)]
    np.testing.assert_allclose(*losses, rtol=0.03)  # another processor rounds differently
    if not losses[0]:
        assert now.scores["test"].accuracy == before.scores["test"].accuracy


ALL_NOTEBOOKS = sorted(path.name for path in RELEASE.glob("nbs/*.ipynb"))


@pytest.mark.parametrize(
    "name", ALL_NOTEBOOKS if os.environ.get("KNREADER_TEST_RELEASE") else ["exp_facts.ipynb", "playground.ipynb"]
)
def test_a_notebook_of_the_release_runs(name, monkeypatch):
    shutil.copytree(RELEASE / "nbs", "nbs")
    if name == "exp_speed.ipynb":
        monkeypatch.setenv("IN_TEST", "1")  # which makes the benchmark tiny
    output = [] if name.startswith("exp_") else ["runs/" + name]  # the hook has to know an old experiment
    Path("runs").mkdir()
    done = shell("papermill", f"nbs/{name}", *output)
    assert done.status == 0 and Path("runs", name).exists(), done.err
