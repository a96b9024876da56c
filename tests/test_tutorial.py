"""The tutorial, on books that are not the sample's own files, and its verdict."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT, needs_spacy, shell

from knreader.cloze.dataset import configure
from knreader.core.readers import Scores
from knreader.data.sources import SAMPLE
from knreader.study.compare import deal_books, facts_verdict, own_dataset, own_questions


@needs_spacy
def test_a_folder_of_books_and_a_table_end_in_a_verdict():
    Path("books").mkdir()
    for book in SAMPLE.glob("*/The_*.txt"):
        shutil.copy(book, "books")
    Path("facts.csv").write_text("key;Opens;box\nfox;Eats;hen\nbread;Feeds;mouse\nlamp;Lights;rock\nsnow;Covers;hill\n")
    settings = ["-p", "books", "books", "-p", "facts", "facts.csv", "-p", "preset", "smoke"]
    done = shell("papermill", ROOT / "nbs" / "tutorial.ipynb", "trial.ipynb", *settings)
    assert done.status == 0, done.err
    configs = [json.loads(path.read_text())["config"] for path in Path("runs").glob("*/record.json")]
    assert len(configs) == 9 and len({one["budget"] for one in configs}) == 1
    table = Path("runs/figures/trial.md").read_text(encoding="utf-8")
    assert "Verdict: " in table and "Your own data" in table


@pytest.mark.parametrize(
    ("rewired", "own", "size", "words"),
    [(0.6, 0.7, 5000, "facts helped"), (0.75, 0.7, 5000, "did not help"), (0.6, 0.6, 100, "can't be told")],
)
def test_the_verdict_follows_a_known_effect(rewired, own, size, words):
    rng = np.random.default_rng(0)

    def run(accuracy):
        scores = Scores("", ["book"], np.zeros(size, int), np.arange(size), {"full": rng.random(size) < accuracy})
        return SimpleNamespace(scores={"test": scores}, data={"kind": "sample"}, config=SimpleNamespace(preset="smoke"))

    arms = {"AS Reader": 0.6, "Rewired facts": rewired, "Your facts": own}
    assert words in facts_verdict({label: [run(accuracy) for _ in range(3)] for label, accuracy in arms.items()}).title


@pytest.mark.parametrize("own", [[1, 0, 1], [1, 1, 1], [0, 0, 0], [1, 0] * 100])
def test_few_questions_or_disagreements_decide_nothing(own):
    def runs(right):
        scores = Scores("", ["book"], np.zeros(len(own), int), np.arange(len(own)), {"full": np.array(right, bool)})
        config = SimpleNamespace(preset="smoke")
        return [SimpleNamespace(scores={"test": scores}, data={"kind": "sample"}, config=config)] * 3

    others = own if 0 < sum(own) < len(own) else [1 - one for one in own]  # they agree on all, or differ on all
    table = facts_verdict({"AS Reader": runs(others), "Rewired facts": runs(others), "Your facts": runs(own)})
    assert "can't be told" in table.title and table.rows[0]["Gain of your facts ±"] > 3
    assert table.rows[2]["Test ±"] > 3


def test_the_control_spoils_facts_whose_relations_all_differ():
    facts = {("key", "Opens", "box"), ("fox", "Eats", "hen"), ("bread", "Feeds", "mouse"), ("snow", "Covers", "hill")}
    Path("facts.csv").write_text("".join(",".join(fact) + "\n" for fact in sorted(facts)))
    config = configure("smoke", data="sample", source="all", control="rewired")
    questions = own_questions(deal_books(SAMPLE), config)
    spoiled = {fact[:3] for fact in own_dataset(questions, Path("facts.csv"), config).splits["train"].facts}
    assert len(spoiled) >= 3 and not spoiled & facts
