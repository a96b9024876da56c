"""A researcher's own reader and questions, through `knreader.api`."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import needs_spacy, shell

from knreader.api import ASReader, KnReader, ask, compare, evaluate, list_runs, register
from knreader.core import readers as registry
from knreader.data.sources import SAMPLE

QUICK = {"seeds": 1, "preset": "smoke", "budget": 64}
ANIMALS = ["hen", "fox", "owl", "cat", "dog"]
CLOZE = [
    {"story": f"The {a} woke. The {b} slept.", "question": "The ___ slept on.", "options": sorted([a, b]), "answer": b}
    for a in ANIMALS
    for b in ANIMALS
    if a != b
]
SCRIPT = """
from knreader.api import KnReader, compare, register

def share():
    return 0.25

@register("mine", boost=1.0)
class Mine(KnReader):
    def context_share(self, context, knowledge):
        return share() * self.config.boost

found = compare(["mine"], seeds=1, preset="smoke", budget=32, boost=[1, 2], workers=WORKERS)
print(*found.runs["folder"])
"""


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    list(map(registry.reader_named, registry.reader_names()))
    monkeypatch.setattr(registry, "_READERS", dict(registry._READERS))


def test_a_script_trains_on_workers_once_and_again_when_it_is_edited(cli):
    def run(text, workers=None):
        Path("mine.py").write_text(text.replace("WORKERS", str(workers)))
        done = shell(sys.executable, "mine.py")
        assert done.status == 0, done.err
        return done.out.split(), done.err

    first, said = run(SCRIPT, workers=1)
    assert len(set(first)) == 2 and "2 runs, of which 2 to do" in said
    again, said = run(f"# My reader\n{SCRIPT}")
    assert again == first and "Training" not in said
    edited, _ = run(SCRIPT.replace("0.25", "0.35"))
    assert not set(edited) & set(first)

    Path("story.txt").write_text("A fox saw a hen.")  # here the reader is unknown, and its records can still be listed
    assert cli("ask", "story.txt", "--question", "The ___ hid.", "--model", first[0]).refused("not registered")
    assert len(json.loads(cli("runs", "--json").out)["runs"]) == 4


def test_a_subclass_is_not_given_the_stock_readers_runs_and_its_own_forward_is_scored():
    @register("last")
    class Last(KnReader):
        def forward(self, batch):
            scores = super().forward(batch)
            return (0 * scores + torch.arange(scores.shape[1])).log_softmax(1)

    found = compare(["knreader", "last"], **QUICK)
    ours = found.predictions.query("reader == 'last'")
    assert found.runs["folder"].is_unique and (ours["prediction"] == ours["options"].str[-1]).all()
    assert found.table["Valid"][1] == pytest.approx(100 * ours["correct"].mean())
    assert "image/png" in found._repr_markdown_() and found.curves()._repr_png_()
    assert ask("A fox saw a hen.", "The ___ hid.", "fox,hen", model=found.runs["folder"][1]).answer == "hen"

    again = eval(found.runs["command"][1])
    assert again.runs["folder"][0] == found.runs["folder"][1] and len(list_runs()) == 2
    Last.extra = 1
    assert "has changed" in ask("A fox saw a hen.", "The ___ hid.", model=again.runs["folder"][0]).evidence["notes"][-1]
    register("last", boost=1.0)(Last)  # the earlier comparison keeps its table, but can't be run with the new code
    assert again.table["Valid"][0] == found.table["Valid"][1]
    with pytest.raises(ValueError, match="has changed since this comparison"):
        again.predictions


def test_a_forward_that_returns_logits_is_refused():
    @register("logits")
    class Logits(ASReader):
        def forward(self, batch):
            return super().forward(batch) + 5

    with pytest.raises(ValueError, match="must return log-probabilities"):
        compare([Logits], questions=CLOZE, **QUICK)


def test_a_reader_may_have_weights_of_any_shape():
    @register("square")
    class Square(ASReader):
        def __init__(self, config, words):
            super().__init__(config, words)
            self.weights = torch.nn.Parameter(torch.eye(2))

    assert compare([Square], questions=CLOZE, **QUICK).table["Reader"].tolist() == ["square"]


def test_each_task_has_its_own_baseline():
    table = compare(["as-reader"], task=["CN", "NE"], rate=[0.001, 0.002], **QUICK | {"budget": 32}).table
    assert table["Task"].tolist() == ["CN", "CN", "NE", "NE"]
    assert table["Valid gain"].isna().tolist() == [True, False, True, False]


def test_train_takes_a_file_and_its_command_finds_the_run_again(cli):
    pd.DataFrame(CLOZE).to_json("mine.jsonl", orient="records", lines=True)
    Path("kb.csv").write_text("hen,IsA,bird\nfox,Desires,hen\n")
    flags = ["--questions", "mine.jsonl", "--kb", "kb.csv", "--preset", "smoke", "--budget", 32, "--json"]
    record = json.loads(cli("train", *flags).out)
    assert record["data"]["kind"] == "own" and record["data"]["questions"] == {"train": 17, "valid": 1, "test": 2}
    [command] = list_runs()["command"]
    assert "Training" not in cli(*command.split()[1:]).err and record["name"] in cli("runs").out

    Path("kb.csv").write_text("hen,IsA,bird\n")
    assert json.loads(cli("train", *flags).out)["name"] != record["name"]
    Path("mine.jsonl").write_text(json.dumps(CLOZE[0] | {"answer": None}))
    assert cli("train", *flags).refused("mine.jsonl, line 1", "no answer")


@needs_spacy
def test_multiple_choice_readers_train_on_any_number_of_options():
    questions = [
        one | {"question": "Who slept?", "options": one["options"] + ["nobody", "a mouse"][: n % 3]}
        for n, one in enumerate(CLOZE)
    ]
    found = compare(["sliding-window", "as-rte"], 2, "smoke", questions=questions, test=True, epochs=1)
    assert found.table["Seeds"].tolist() == [1, 2] and found.table["Test gain"].notna()[1]
    assert found.predictions.query("reader == 'as-rte' and split == 'test'")["id"].tolist() == [19, 20] * 2

    folder = found.runs["folder"].iloc[-1]
    together, alone = evaluate(questions, folder)["rows"][0], evaluate(questions[:1], folder)["rows"][0]
    assert together["scores"] == pytest.approx(alone["scores"], abs=1e-5) and len(alone["scores"]) == 2


def test_test_scores_stay_hidden_unless_they_are_asked_for():
    assert "Test" in compare("as-reader", test=True, **QUICK).table
    untested = compare("as-reader", **QUICK)
    assert "Test" not in untested.table and set(untested.predictions["split"]) == {"valid"}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: compare(["as-reader", "mien"]), "unknown model 'mien'"),
        (lambda: compare(["as-reader", "as-rte"]), "same kind of question"),
        (lambda: compare([ASReader, type("Stray", (ASReader,), {})]), "Stray is not registered"),
        (lambda: compare("as-reader", hidden=[]), "list for hidden is empty"),
        (lambda: compare("knreader", controls=3), "unknown control"),
        (lambda: compare("as-reader", test="later"), "test must be"),
        (lambda: compare([]), "one or more readers"),
        (lambda: compare("frequency"), "nothing to train"),
        (lambda: compare("as-reader", hiden=8), "did you mean 'hidden'"),
        (lambda: compare("as-reader", seeds=0), "seeds must be"),
        (lambda: compare("as-reader", controls=True), "nothing for a control"),
        (lambda: compare("knreader", controls="shuffled"), "unknown control"),
        (lambda: compare("knreader", kb="nowhere.csv"), "nowhere.csv"),
        (lambda: compare("as-reader", questions=CLOZE[:2]), "too few stories"),
        (lambda: compare("as-reader", questions=SAMPLE / "valid"), "has train in its name"),
        (lambda: compare("as-reader", test=True, **QUICK).verdict(), "needs a rival"),
        (lambda: register("knreader"), "one of our readers"),
        (lambda: register("../mine"), "letters, digits"),
        (lambda: register(KnReader), "needs a name"),
        (lambda: register("mine", hidden=4), "setting of every reader"),
        (lambda: register("mine", sizes=[4]), "must be a number"),
        (lambda: register("mine")(torch.nn.Linear), "subclass"),
        (lambda: evaluate(CLOZE, register("bare")(type("Bare", (ASReader,), {})) and "bare"), "no weights"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_compare_is_told_how_to_read_the_questions():
    rows = [one | {"answer": 1 + one["options"].index(one["answer"])} for one in CLOZE]
    pd.DataFrame(rows).rename(columns={"story": "Tale"}).to_json("mine.jsonl", orient="records", lines=True)
    found = compare("as-reader", questions="mine.jsonl", answers="from-1", columns={"story": "Tale"}, **QUICK)
    assert found.predictions["answer"].tolist() == [CLOZE[17]["answer"]]
