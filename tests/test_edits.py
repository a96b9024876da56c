"""A run is reused only for the reader, the data and the device that it was meant for."""

import sys
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import torch
from test_api import CLOZE, own_registry  # noqa: F401

from knreader.api import KnReader, ask, book_questions, compare, register
from knreader.cloze import training
from knreader.data.sources import SAMPLE
from knreader.kernels.bigru import without_kernel
from knreader.study import runs, sweeps
from knreader.study.report import ExperimentRunner

QUICK = {"seeds": 1, "preset": "smoke", "budget": 32, "questions": CLOZE}
LIBRARY = """
from functools import wraps

def halved(scores):
    return 0.5 * scores

def sharpened(forward):
    @wraps(forward)
    def wrapper(self, batch):
        return (3 * forward(self, batch)).log_softmax(1)
    return wrapper
"""
READER = """
import random
import numpy as np
import torch
from library import sharpened

TABLE, SCALES = torch.tensor([1.0, 1.0]), {"training": 1.0, "scoring": 1.0}

@register("mine")
class Mine(KnReader):
    def __init__(self, config, words):
        super().__init__(config, words)
        self.register_buffer("steps", torch.zeros(()))

    @sharpened
    def forward(self, batch):
        from library import halved
        self.steps += self.training
        scores = halved(super().forward(batch)) * TABLE * SCALES["training" if self.training else "scoring"]
        early, late = map(float, Path("scales.txt").read_text().split())
        noise = torch.rand(2) + random.random() * torch.from_numpy(np.random.rand(2)).float()
        return scores * (early if self.steps < 6 else late) * (2 if self.steps > 1000 else 1) + noise
"""


@pytest.fixture
def mine(monkeypatch):
    "Define a reader that uses a library, globals, a file and random numbers. The library may be edited."
    Path("scales.txt").write_text("1 1")

    def define(old="", new="", reader=READER):
        monkeypatch.setitem(sys.modules, "library", library := ModuleType("library"))
        exec(LIBRARY.replace(old, new), vars(library))
        exec(reader, scope := {"__name__": "mine", "register": register, "KnReader": KnReader, "Path": Path})
        return scope

    return define


def folder(**settings):
    return compare("mine", **QUICK | settings).runs["folder"][0]


def warns(model):
    return "has changed" in str(ask("A fox saw a hen.", "The ___ hid.", "fox,hen", model=model).evidence["notes"])


def test_every_edit_is_a_new_run_and_undoing_it_finds_the_old_one(mine, capsys):
    edits = {
        "a helper that a method imports": lambda: mine("0.5 *", "0.55 *"),
        "a decorator's body": lambda: mine("3 *", "4 *"),
        "a global tensor": lambda: mine()["TABLE"].mul_(1.2),
        "a dictionary's value, in training": lambda: scope["SCALES"].update(training=1.1),
        "a dictionary's value, in scoring": lambda: scope["SCALES"].update(scoring=1.1),
        "a branch that is not reached": lambda: mine(reader=READER.replace("(2 if", "(3 if")),
        "a file": lambda: Path("scales.txt").write_text("1.3 1"),
    }
    mine()
    first = folder()
    for name, edit in edits.items():
        scope = mine()
        assert not warns(first)
        edit()
        assert folder() != first and (warns(first) or "in training" in name), name
    capsys.readouterr()
    Path("scales.txt").write_text("1.0 1.0")
    with without_kernel():  # which rounds otherwise, as another processor does
        assert folder() == first and "Training" not in capsys.readouterr().err
    assert len(list(Path("runs").glob("*/record.json"))) == 1 + len(edits)


def test_an_edit_that_shows_only_in_the_trained_reader(mine):
    mine()
    longer = {"budget": 256, "validate_every": 256}  # eight steps
    found = compare("mine", **QUICK | longer)
    Path("scales.txt").write_text("1 2")
    assert folder(**longer) == folder(**longer) != found.runs["folder"][0]
    with pytest.raises(ValueError, match="has changed since this comparison"):
        found.predictions
    Path("scales.txt").write_text("1 1")
    assert 100 * found.predictions["correct"].mean() == found.table["Valid"][0]


def test_an_unfinished_run_is_resumed_only_by_its_own_reader(mine, monkeypatch, capsys):
    mine()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(training, "_validate", lambda *_: 1 / 0)
        folder()
    for scales, resumes in [("2 1", False), ("1 1", True)]:
        Path("scales.txt").write_text(scales)
        folder()
        assert ("Resuming" in capsys.readouterr().err) == resumes


@pytest.mark.parametrize("seeded", [True, False])
def test_a_worker_refuses_a_reader_that_steadily_behaves_otherwise_there(mine, seeded):
    mine(reader=READER if seeded else READER.replace("random.rand(", "random.default_rng().random("))
    found = compare("mine", **QUICK)
    assert (folder() == found.runs["folder"][0]) == seeded and not warns(found.runs["folder"][0])
    config = found.conditions[0].resolved
    pickled = sweeps._pickled_reader(found.workspace, config)
    Path("scales.txt").write_text("2 1")
    with pytest.raises(ValueError, match="otherwise on the worker") if seeded else nullcontext():
        sweeps._work(found.workspace, config, True, pickled)


@pytest.mark.parametrize(("file", "old", "new"), [("mine.jsonl", "slept", "sang"), ("facts.csv", "bird", "mammal")])
def test_predictions_never_come_from_an_edited_file(file, old, new):
    pd.DataFrame(CLOZE).to_json("mine.jsonl", orient="records", lines=True)
    Path("facts.csv").write_text("hen,IsA,bird\ndog,IsA,pet\n")
    found = compare("knreader", **QUICK | {"questions": "mine.jsonl", "kb": "facts.csv"})
    before = Path(file).read_text()
    Path(file).write_text(before.replace(old, new))
    with pytest.raises(ValueError, match="have changed since this comparison"):
        found.predictions
    Path(file).write_text(before)
    assert 100 * found.predictions["correct"].mean() == found.table["Valid"][0]


def test_an_interval_on_one_question_is_the_whole_scale():
    found = compare(["as-reader", "knreader"], **QUICK)
    assert repr(found).count("(0.0 to 100.0)") == 2 and "(-100.0 to +100.0)" in repr(found)
    assert found.table["Valid ±"].tolist() == [100, 100] and np.isfinite(found.table["Valid gain ±"][1])
    [bar] = found.plot().figure.axes[0].containers[0].lines[2][0].get_segments()
    assert bar[:, 0].tolist() == [0, 100]


def test_scores_that_are_not_numbers_are_refused(mine):
    mine()
    model = folder()
    Path("scales.txt").write_text("nan nan")
    with pytest.raises(ValueError, match="not numbers"):
        warns(model)


@pytest.mark.parametrize(("device", "preset"), [("cpu", "cpu"), ("auto", "paper")])
def test_beside_a_gpu_the_device_decides_the_preset(monkeypatch, cli, device, preset):
    def stop(workspace, config):
        raise runs.InputError(f"preset {(config[0] if isinstance(config, list) else config).preset}")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.delenv("IN_TEST", raising=False)
    for name in ("as_asked", "missing"):
        monkeypatch.setattr(runs.Workspace, name, stop)
    pd.DataFrame(CLOZE).to_json("mine.jsonl", orient="records", lines=True)
    Path("plan.toml").write_text('[[runs]]\nquestions = "mine.jsonl"')

    assert ExperimentRunner(data="official", device=device).preset == preset
    assert f"preset {preset}" in cli("train", "--questions", "mine.jsonl", "--device", device).err
    assert f"preset {preset}" in cli("sweep", "plan.toml", "--device", device).err
    with pytest.raises(ValueError, match=f"preset {preset}"):
        compare("as-reader", questions="mine.jsonl", device=device)
    assert book_questions(SAMPLE, device=device).folder == book_questions(SAMPLE, preset=preset).folder
