"""The two notebooks that users make their own: the tutorial, and "Your own reader"."""

import ast
import json
import shutil
from io import StringIO
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, needs_spacy, shell
from nbclient import NotebookClient

from knreader.api import SAMPLE, book_questions, compare
from knreader.cloze.dataset import configure
from knreader.cloze.prepare import prepare
from knreader.study.compare import _conditions, _verdict
from knreader.study.results import Results, made_up

TUTORIAL, OWN_READER = ROOT / "nbs" / "tutorial.ipynb", ROOT / "nbs" / "your_own_reader.ipynb"


def code_of(path):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", [TUTORIAL, OWN_READER])
def test_they_import_only_the_public_interface(path):
    nodes = list(ast.walk(ast.parse("\n".join(code_of(path)))))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {"knreader.api"} <= {one for one in modules if "knreader" in one} <= {"knreader.api", "knreader.ask"}


def test_your_own_reader_shows_each_edit_in_one_kernel(monkeypatch):
    monkeypatch.delenv("IN_TEST", raising=False)
    Path("runs/mine").mkdir(parents=True)
    original, cells = code_of(OWN_READER), []
    for old, new in [("", ""), ("temperature=0.1", "temperature=10"), ("return cosines", "return -cosines")]:
        assert any(old in source for source in original)
        cells += [source.replace(old, new) for source in original]
        cells.append("print(found.table.to_csv())")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=300).execute()

    printed = [cell.outputs[0].text for cell in notebook.cells[len(original) :: len(original) + 1]]
    first, warm, reverse = (pd.read_csv(StringIO(text), index_col="Reader")["Valid"] for text in printed)
    assert first["cosine"] > 90 and warm["cosine"] < 70 and reverse["cosine"] < 70
    assert first["as-reader"] == 25 and first["cosine, rewired facts"] < 35
    assert first["knreader"] == warm["knreader"] == reverse["knreader"]
    assert len(list(Path("runs").glob("*cosine*/record.json"))) == 3 * 4 and Path("runs/mine").exists()


@needs_spacy
def test_a_folder_of_books_and_a_table_end_in_a_verdict():
    Path("books").mkdir()
    for book in SAMPLE.glob("*/The_*.txt"):
        shutil.copy(book, "books")
    Path("facts.csv").write_text("key;Opens;box\nfox;Eats;hen\nbread;Feeds;mouse\nlamp;Lights;rock\nsnow;Covers;hill\n")
    settings = ["-p", "books", "books", "-p", "facts", "facts.csv", "-p", "preset", "smoke"]
    done = shell("papermill", TUTORIAL, "trial.ipynb", *settings)
    assert done.status == 0, done.err
    configs = [json.loads(path.read_text())["config"] for path in Path("runs").glob("*/record.json")]
    assert len(configs) == 9 and len({one["budget"] for one in configs}) == 1
    assert all(4 * one["validate_every"] >= one["budget"] for one in configs)
    table = Path("runs/figures/verdict.md").read_text(encoding="utf-8")
    assert "can't be told at this size" in table and "own data" in table.lower()


def test_the_tutorial_refuses_an_unknown_parameter():
    done = shell("papermill", TUTORIAL, "trial.ipynb", "-p", "book", "books")
    assert done.status != 0 and "did you mean 'books'" in done.err and not list(Path().glob("runs/*/record.json"))


def test_questions_from_books_reach_a_run_as_the_study_builds_them():
    ours = prepare(configure("smoke", model="as-reader", questions=str(book_questions(SAMPLE, "CN", "smoke").folder)))
    theirs = prepare(configure("smoke", model="as-reader", data="sample"))
    for name, split in ours.splits.items():
        for part in ("tokens", "story", "question", "candidates", "answer"):
            assert np.array_equal(getattr(split.questions, part), getattr(theirs.splits[name].questions, part))


@pytest.mark.parametrize(("built_for", "reach"), [("smoke", 4), ("paper", 1)])
def test_a_record_has_the_reach_that_the_questions_were_built_with(built_for, reach):
    found = compare("as-reader", 1, "smoke", questions=book_questions(SAMPLE, "CN", built_for).folder, budget=32)
    assert [record.data["reach"] for record in found.results.records] == [reach]


def test_the_control_spoils_facts_whose_relations_all_differ():
    facts = {("key", "Opens", "box"), ("fox", "Eats", "hen"), ("bread", "Feeds", "mouse"), ("snow", "Covers", "hill")}
    Path("facts.csv").write_text("".join(",".join(fact) + "\n" for fact in sorted(facts)))
    config = configure("smoke", questions=str(book_questions(SAMPLE).folder), kb="facts.csv", control="rewired")
    spoiled = {fact[:3] for fact in prepare(config).splits["train"].facts}
    assert len(spoiled) >= 3 and not spoiled & facts


def verdict_on(plain, own, rewired):
    "Each reader is a function that gives the right answers of one seed."
    conditions = _conditions(["as-reader", "knreader"], ["rewired"], "cpu", {})
    readers = zip(conditions, [plain, own, rewired], strict=True)
    records = [made_up(one, seed, answers()) for one, answers in readers for seed in (1, 2, 3)]
    return _verdict(conditions, Results(records, "cpu"), points=1).frame.iloc[0]


@pytest.mark.parametrize(
    ("own", "rewired", "size", "words"),
    [(0.7, 0.6, 5000, "holds"), (0.7, 0.75, 5000, "does not hold"), (0.6, 0.6, 100, "can't be told")],
)
def test_the_verdict_follows_a_known_effect(own, rewired, size, words):
    rng = np.random.default_rng(0)
    readers = [lambda accuracy=accuracy: rng.random(size) < accuracy for accuracy in (0.6, own, rewired)]
    assert verdict_on(*readers)["Verdict"].startswith(words)


@pytest.mark.parametrize("own", [[1, 0, 1], [1, 1, 1], [0, 0, 0], [1, 0] * 100])
def test_few_questions_or_disagreements_decide_nothing(own):
    others = own if 0 < sum(own) < len(own) else [1 - one for one in own]  # they agree on all, or differ on all
    found = verdict_on(lambda: others, lambda: own, lambda: others)
    assert "can't be told" in found["Verdict"] and found["Test gain ±"] > 3
