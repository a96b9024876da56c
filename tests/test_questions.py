"""Files of questions as people save them."""

import csv
import gzip
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import shell
from hypothesis import given
from hypothesis import strategies as st

from knreader.api import evaluate
from knreader.cloze import prepare
from knreader.cloze.dataset import configure
from knreader.data.cbt import read_cbt
from knreader.data.question_files import read_questions
from knreader.data.sources import SAMPLE

ROWS = [
    {
        "id": "a",
        "story": '"Run," said a fox. A hen ran; the hen hid.',
        "question": "The ___ hid.",
        "options": ["fox", "hen"],
        "answer": "hen",
    },
    {
        "id": "b",
        "story": "An owl, a cat and an owl saw a dog.",
        "question": "The ___ barked.",
        "options": ["owl", "cat", "dog"],
        "answer": "dog",
    },
]
BARRED = [row | {"options": "|".join(row["options"])} for row in ROWS]


def as_csv(rows, title="", **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return (title + text.getvalue()).encode()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def renamed(rows, **names):
    return [{names.get(name, name): value for name, value in row.items()} for row in rows]


SAVED = {
    "json lines": as_lines(ROWS),
    "json": json.dumps(ROWS, indent=2).encode(),
    "gzip": gzip.compress(as_lines(ROWS)),
    "parquet": pd.DataFrame(ROWS).to_parquet(),
    "csv": as_csv(BARRED),
    "ids as the index": pd.DataFrame(ROWS).set_index("id").to_parquet(),
    "csv of arrays": as_csv([row | {"story": [row["story"]], "options": np.array(row["options"])} for row in ROWS]),
    "pandas' csv": pd.DataFrame(ROWS).to_csv().encode(),
    "excel": b"\xef\xbb\xbf"
    + as_csv(BARRED, "My questions;;\r\n;;\r\n", delimiter=";", quoting=csv.QUOTE_ALL)
    + b";;;;\r\n",
    "bare tabs": as_csv(BARRED, delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None),
    "other names": as_csv(renamed(BARRED, id="QID", story="Passage", options="Choices", answer="Correct Answer")),
    "letters": as_lines([row | {"answer": letter} for row, letter in zip(ROWS, "Bc", strict=True)]),
    "labels": as_lines(renamed([row | {"answer": n} for n, row in enumerate(ROWS, 1)], answer="label")),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_content_decides_and_not_the_name(cli, form):
    Path("questions.tsv").write_bytes(SAVED[form])
    Path("questions.ans").write_text("A\n")
    found = json.loads(cli("evaluate", "questions.tsv", "--model", "frequency", "--json").out)
    assert found["rows"] == [
        {"id": "a", "prediction": "hen", "answer": "hen", "scores": {"fox": 1 / 3, "hen": 2 / 3}},
        {"id": "b", "prediction": "owl", "answer": "dog", "scores": {"owl": 0.5, "cat": 0.25, "dog": 0.25}},
    ]
    assert found["accuracy"] == 0.5 and found["interval"] == pytest.approx([0.0945, 0.9055], abs=1e-4)  # Wilson's


def test_memory_and_standard_input_do_as_well_as_a_file():
    piped = shell("knreader", "evaluate", "-", "--model", "frequency", "--json", input=SAVED["csv"].decode())
    assert json.loads(piped.out) == evaluate(ROWS, "frequency") == evaluate(pd.DataFrame(BARRED), "frequency")


def test_hugging_faces_cbt_scores_as_cbts_own_file_does(cli):
    assert cli("build", SAMPLE / "valid" / "The_Key_in_the_Well.txt", "-o", "cbt.csv").status == 0
    rows = [
        {"sentences": one.story.splitlines(), "question": one.question}
        | {"answer": one.options[one.answer], "options": one.options}
        for one in read_cbt(Path("cbt.csv"))
    ]
    pd.DataFrame(rows).to_parquet("cbt.parquet")
    assert evaluate("cbt.parquet", "as-reader") == evaluate("cbt.csv", "as-reader")


def test_mctest_under_any_name_keeps_its_letters():
    for suffix, name in {".tsv": "mine.txt", ".ans": "mine.ans"}.items():
        shutil.copy((SAMPLE / "choice" / "sample.test.tsv").with_suffix(suffix), name)
    found = evaluate("mine.txt", "window-distance")
    options = [question.options for question in read_questions("mine.txt")]
    assert [own["ABCD".index(one)] for own, one in zip(options, found["predictions"], strict=True)] == [
        row["prediction"] for row in found["rows"]
    ]


def test_many_own_questions_are_prepared_once_for_all_seeds(cli, monkeypatch):
    assert cli("build", SAMPLE / "valid" / "The_Key_in_the_Well.txt", "-o", "mine.txt").status == 0

    def fingerprint(**settings):
        return prepare.prepare(configure("smoke", questions="mine.txt", **settings)).fingerprint

    usual, rewired = fingerprint(), fingerprint(control="rewired")
    monkeypatch.setattr(prepare, "_MANY", 1)
    assert fingerprint() == usual != rewired == fingerprint(control="rewired")
    monkeypatch.delattr(prepare, "own_split")
    assert fingerprint(seed=2) == usual


def test_openbookqa_has_its_published_size(real_data):
    questions = read_questions(real_data("openbookqa*/**/dev.jsonl"))
    assert len(questions) == 500 and {(len(one.options), one.answer >= 0, one.facts) for one in questions} == {
        (4, True, ())
    }


def test_questions_with_no_answers_get_predictions(cli):
    Path("open.jsonl").write_bytes(as_lines([row | {"answer": None} for row in ROWS]))
    assert cli("evaluate", "open.jsonl", "--model", "frequency").out == "a\then\nb\towl\n"
    assert evaluate("open.jsonl", "sliding-window")["accuracy"] is None


TEXT = st.text("ab,;\"'\t é", min_size=1, max_size=8).map(lambda text: " ".join(f"x{text}y".split()))


@given(
    st.lists(st.tuples(TEXT, st.lists(TEXT, min_size=2, max_size=4, unique=True)), min_size=1, max_size=3),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_spreadsheet(tmp_path_factory, asked, separator):
    rows = [{"question": question, "options": "|".join(options), "answer": options[-1]} for question, options in asked]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(as_csv(rows, delimiter=separator))
    assert [(one.question, list(one.options), one.answer) for one in read_questions(path)] == [
        (question, options, len(options) - 1) for question, options in asked
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (as_lines(ROWS)[:-9], ["line 2", "not valid JSON"]),
        (SAVED["parquet"][:-9], ["damaged or cut off"]),
        (as_lines([ROWS[0], ROWS[1] | {"answer": "wolf"}]), ["line 2", "'wolf' is not among"]),
        (as_lines([ROWS[0] | {"answer": 1}]), ["from 0 or from 1"]),
        (as_lines([ROWS[0] | {"options": "fox, hen"}]), ["line 1", "between bars"]),
        (as_lines([ROWS[0] | {"options": ["hen", "hen"]}]), ["line 1", "twice"]),
        (as_lines([ROWS[0] | {"options": ["hen", "wolf"]}]), ["line 1", "'wolf' is not in the story"]),
        (as_lines([ROWS[0] | {"story": "hen " * 100_001}]), ["line 1", "limit of 100,000"]),
        (as_lines([ROWS[0], ROWS[1] | {"question": "Who barked?"}]), ["line 2", "needs one XXXXX"]),
        (as_csv(renamed(BARRED, options="picks")), ["line 2", "there are no options"]),
        (b"question,options\nThe ___ hid, at last.,fox|hen\n", ["line 2", "3 cells under 2 columns"]),
        (b'question,options\n"The ___ hid.,fox|hen\n', ["quotation mark"]),
        (b"question,options\n", ["no questions"]),
        (b"question,A,B,C,D,answer\nWho?,fox,,hen,owl,C\n", ["line 2", "option 2 is empty"]),
        (b"question,options,answer,Answer\nWho?,fox|hen,fox,hen\n", ["line 1", "answer twice"]),
    ],
)
def test_a_flaw_is_named_with_its_place(cli, content, words):
    Path("bad").write_bytes(content)
    assert cli("evaluate", "bad", "--model", "frequency").refused("bad", *words)
