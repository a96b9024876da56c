"""The records, checkpoints and plans that earlier releases stored still open.

`release/runs/COMMIT/` holds smoke runs on the sample, each made by that release. `release/files/` holds a plan, and the
questions and facts of a user's own run.
"""

import base64
import json
import shlex
import shutil
import sys
import zlib
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, needs_spacy

from knreader import api

RELEASE = ROOT / "tests" / "release"
SAMPLE = Path(str(files("knreader"))) / "sample"
FOLDERS = {folder.name: folder for folder in sorted(RELEASE.glob("runs/*/*"))}
RECORDS = {name: json.loads((folder / "record.json").read_text()) for name, folder in FOLDERS.items()}
PARSING = ("as-rte", "as-rte-pretrained", "pretrained")


class Scaled(api.KnReader):
    "The user's reader of one stored run. The run has a digest of its code, so it must stay as it is."

    def __init__(self, config, words):
        super().__init__(config, words)
        self.scale = torch.nn.Parameter(torch.tensor(config.first_scale))

    def forward(self, batch):
        return (self.scale * super().forward(batch)).log_softmax(1)


@pytest.fixture(autouse=True)
def own_files(isolated):
    shutil.copytree(RELEASE / "files", ".", dirs_exist_ok=True)


def runs_of(*models, release="*"):
    "The names of some readers' stored runs."
    names = [folder.name for folder in sorted(RELEASE.glob(f"runs/{release}/*"))]
    return [name for name in names if RECORDS[name]["config"]["model"] in models]


def marked(names):
    return [pytest.param(name, marks=[needs_spacy] if name in runs_of(*PARSING) else []) for name in names]


def restore(*names):
    for name in names:
        shutil.copytree(FOLDERS[name], Path("runs", name))


def listed(cli):
    return {run["name"]: run for run in json.loads(cli("runs", "--json").out)["runs"]}


def train(cli, command):
    done = cli(*shlex.split(command)[1:], "--json")
    assert done.status == 0, done.err
    return json.loads(done.out)


def right(record):
    "What each test question earned: a bit, or a running sum of millionths."
    scores = record["scores"]["test"]
    row = scores["right"]["full"]
    if isinstance(row, str):
        bits = np.frombuffer(zlib.decompress(base64.b64decode(row)), "u1")
        return np.unpackbits(bits, count=scores["questions"]).tolist()
    steps = np.frombuffer(zlib.decompress(base64.b64decode(row["millionths"])), "<i4")
    return (steps.cumsum() / 1e6).tolist()


def test_every_record_is_listed_with_its_accuracies(cli):
    restore(*RECORDS)
    found = listed(cli)
    assert found.keys() == RECORDS.keys()
    for name, record in RECORDS.items():
        for split, scores in record["scores"].items():
            assert found[name][split] == pytest.approx(scores["accuracy"])


@pytest.mark.parametrize("name", [name for name in RECORDS if name not in runs_of("scaled")])
def test_the_listed_command_finds_the_whole_record(cli, name):
    restore(name)
    found, stored = train(cli, listed(cli)[name]["command"]), RECORDS[name]
    assert stored["config"].items() <= found["config"].items()  # a later release may have more settings
    assert found | {"config": stored["config"]} == stored


@pytest.mark.parametrize("name", marked(runs_of("fact-reader", "as-rte", "open-book", release="a84e6a3")))
def test_the_listed_command_repeats_the_run(cli, name):
    "The fact-reader finds its AS Reader trained already, and as-rte its teacher and its entailment model."
    parts = runs_of("as-reader", "teacher", "entailment")
    restore(name, *parts)
    command = listed(cli)[name]["command"]
    shutil.rmtree(Path("runs", name))
    found, stored = train(cli, command), RECORDS[name]

    assert found["name"] == name and listed(cli).keys() == {name, *parts}
    assert stored["data"].items() <= found["data"].items()
    assert found["scores"]["test"]["fingerprint"] == stored["scores"]["test"]["fingerprint"]
    now, before = ([point["loss"] for point in one["training"]["curve"]] for one in (found, stored))
    assert before and now == pytest.approx(before, rel=0.002)  # another processor rounds differently


def assert_scores_again(cli, name, repeat):
    "Take the test scores out of a record, and have the trained run give them again, question by question."
    stored, path = RECORDS[name], Path("runs", name, "record.json")
    restore(name)
    command = listed(cli)[name]["command"]
    path.write_text(json.dumps(stored | {"scores": {"valid": stored["scores"]["valid"]}}))
    repeat(command)
    assert right(json.loads(path.read_text())) == right(stored)


@pytest.mark.parametrize("name", runs_of("teacher", "entailment", "sliding-window", "window-distance"))
def test_a_part_or_a_baseline_scores_as_its_record_says(cli, name):
    assert_scores_again(cli, name, lambda command: train(cli, command))


@pytest.mark.parametrize("name", marked(runs_of("as-reader", "knreader", "fact-reader", "open-book", *PARSING)))
def test_a_checkpoint_answers_a_file_as_its_record_says(cli, name):
    config, kb = RECORDS[name]["config"], None
    if "questions" in config:
        questions, kb = Path(config["questions"], "test.jsonl"), config["kb"]
    elif config["task"] == "OpenBookQA":
        questions, kb = SAMPLE / "openbook" / "test.jsonl", SAMPLE / "openbook" / "openbook.txt"
    elif config["task"] == "MCTest":
        questions = SAMPLE / "choice" / "sample.test.tsv"
    else:
        questions = "test.txt"
        assert cli("build", SAMPLE / "test" / "The_Bear_and_the_Bell.txt", "-o", questions).status == 0
    rows = api.evaluate(questions, FOLDERS[name], kb)["rows"]
    assert [row["prediction"] == row["answer"] for row in rows] == right(RECORDS[name])


def test_the_run_of_a_users_reader_answers_once_that_is_registered(cli, capsys):
    api.register("scaled", first_scale=2.0)(Scaled)
    [name] = runs_of("scaled")
    restore(name)
    assert cli("build", SAMPLE / "test" / "The_Bear_and_the_Bell.txt", "-o", "test.txt").status == 0
    rows = api.evaluate("test.txt", Path("runs", name))["rows"]
    assert [row["prediction"] == row["answer"] for row in rows] == right(RECORDS[name])
    if sys.version_info[:2] == (3, 11):  # whose bytecode the run has a digest of
        assert "has changed" not in capsys.readouterr().err

    again = eval(listed(cli)[name]["command"], {"compare": api.compare})  # it has no rehearsal to be compared with
    assert listed(cli).keys() == {name, Path(again.runs["folder"][0]).name} and len(listed(cli)) == 2


def test_a_plan_names_the_same_runs(cli):
    restore(*RECORDS)
    assert json.loads(cli("sweep", "plan.toml", "--json").out) == {"skipped": 4, "finished": 0, "failed": {}}
