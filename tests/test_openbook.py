"""`open-book` from the command line: with toy models on the sample, and with the shipped reader on request."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from conftest import ROOT

from knreader.api import evaluate
from knreader.ask import ask
from knreader.core.files import InputError, read_text
from knreader.core.readers import Fact, Question, load_reader
from knreader.data.mctest import gold_facts
from knreader.data.question_files import read_questions
from knreader.data.sources import DATA_SETS, SAMPLE, SPLITS, data_folder, gold_source, split_source, unpack
from knreader.experiments.openbook import RETRIEVED
from knreader.pretrained.open_book import SHIPPED
from knreader.study.results import load_results

BOOK, VALID = SAMPLE / "openbook" / "openbook.txt", SAMPLE / "openbook" / "dev.jsonl"
QUESTION, OPTIONS = "A frost turns water to", ["ice", "steam", "salt"]


def trained(cli, *flags):
    return json.loads(cli("train", "--model", "open-book", "--preset", "smoke", *flags, "--json").out)


def test_a_trained_reader_evaluates_and_asks_as_its_run_scored(cli):
    record = trained(cli)
    folder = f"runs/{record['name']}"
    found = json.loads(cli("evaluate", VALID, "--model", folder, "--kb", BOOK, "--json").out)
    assert found["accuracy"] == record["scores"]["valid"]["accuracy"]
    assert evaluate(VALID, folder)["rows"][0]["scores"] != pytest.approx(found["rows"][0]["scores"], abs=1e-3)

    question = read_questions(VALID)[1]
    answer = ask(None, question.question, options=question.options, model=folder, kb=BOOK)
    assert answer.scores == pytest.approx(found["rows"][1]["scores"], abs=1e-4)
    assert all(fact["subject"] in str(answer) and fact["removed"]["change"] for fact in answer.evidence["facts"])
    assert len(answer.evidence["facts"]) >= 2 and "What the cross-encoder read" in answer._repr_html_()

    story, facts = "It was a cold night. The pond froze.", ["Cold freezes water."]
    told, shouted = (
        ask(case(story), case(QUESTION), options=list(map(case, OPTIONS)), model=folder, kb=list(map(case, facts)))
        for case in (str, str.upper)
    )
    assert list(told.scores.values()) == list(shouted.scores.values())
    assert told.evidence["statements"][0]["premise"] == f"{facts[0]} {story}"
    bare = ask(story, QUESTION, options=OPTIONS, model=folder)
    change = bare.scores[told.answer] - told.scores[told.answer]
    assert told.evidence["no_facts"]["change"] == pytest.approx(change, abs=1e-4) and bare.evidence["no_facts"] is None


def test_the_archive_trains_and_only_the_oracle_needs_the_gold_facts(cli):
    top = Path("OpenBookQA-V1-Sep2018")
    shutil.copytree(BOOK.parent, top / "Data" / "Main")
    (top / "Data" / "Additional").mkdir()
    (top / "Data" / "Additional" / "crowdsourced-facts.txt").write_text("left out")
    for name in ("train", "dev", "test"):
        shutil.copy(BOOK.with_name(f"{name}.jsonl"), top / "Data" / "Additional" / f"{name}_complete.jsonl")
    archive = Path(shutil.make_archive("archive", "zip", ".", top))
    assert len(unpack(archive, DATA_SETS["openbookqa"].members, data_folder() / "openbookqa")) == 7

    hidden = Path(shutil.move(gold_source("valid").paths[0], "hidden"))
    retrieved = trained(cli)
    assert retrieved["data"]["kind"] == "official"
    assert cli("train", "--model", "open-book", "--knowledge", "gold").refused("dev_complete.jsonl", "download")

    shutil.move(hidden, data_folder() / "dev_complete.jsonl")
    gold = trained(cli, "--knowledge", "gold")
    first, second = (Path("runs", run["name"], "model.safetensors").read_bytes() for run in (retrieved, gold))
    assert first == second and gold["training"] == {}


def test_it_trains_on_a_users_questions_and_facts(cli):
    rows = [f"Is {n} even?,yes|no,{'no' if n % 2 else 'yes'}\n" for n in range(10)]
    Path("mine.csv").write_text("question,options,answer\n" + "".join(rows))
    Path("facts.csv").write_text("two,IsA,even number\n")
    record = trained(cli, "--questions", "mine.csv", "--kb", "facts.csv")
    assert set(record["data"]["kinds"].values()) == {"own"} and record["training"]["curve"][-1]["step"] == 2


def test_a_large_book_is_searched_by_words_first_and_its_runs_have_other_names(cli, monkeypatch):
    Path("mine.txt").write_text("".join(f"Stone {n} is grey.\n" for n in range(30)) + "A frost makes ice.\n")
    whole = trained(cli, "--kb", "mine.txt", "--epochs", "0")["name"]
    for module in ("knowledge.lookup", "pretrained.open_book"):
        monkeypatch.setattr(f"knreader.{module}.SMALL_TABLE", 30)
    assert trained(cli, "--kb", "mine.txt", "--epochs", "0")["name"] != whole

    reader = load_reader(f"runs/{whole}", "choice", torch.device("cpu"))
    question = Question(1, "", QUESTION, tuple(OPTIONS), facts=(Fact("salt", "HasProperty", "white"),))
    [prediction] = reader.predict([question], Path("mine.txt"))
    assert set(prediction.facts) == {Fact("a frost makes ice ."), *question.facts}


def test_the_official_files_have_the_published_sizes(real_data):
    real_data("openbook.txt")
    splits = [read_questions(split_source(split).paths[0]) for split in SPLITS]
    assert [len(questions) for questions in splits] == [4957, 500, 500]
    assert gold_facts(gold_source("valid").paths[0]).keys() == {question.id for question in splits[1]}


def test_the_shipped_weights_stay_small():
    assert SHIPPED.stat().st_size < 8_000_000


@pytest.mark.skipif(not os.environ.get("KNREADER_TEST_DOWNLOADS"), reason="needs KNREADER_TEST_DOWNLOADS=1")
def test_the_shipped_reader_is_the_published_run(real_data):
    book = real_data("openbook.txt")
    first = read_text(split_source("valid").paths[0]).splitlines()[:60]
    found = evaluate(list(map(json.loads, first)), "open-book", book)
    published = load_results(ROOT / "results", "cpu", "openbook").scores(RETRIEVED, "valid")[1].right["full"]
    right = [row["prediction"] == row["answer"] for row in found["rows"]]
    assert (right != published[:60]).sum() <= 1  # another processor may break a near tie the other way


def test_a_long_question_is_cut_and_its_options_are_not(cli):
    folder, filler = f"runs/{trained(cli)['name']}", "The farmer looked at the green fields. " * 20

    def scores(question, options=("A stone", "A bird")):
        [row] = evaluate([{"question": question, "options": options, "facts": ["A bird can fly."]}], folder)["rows"]
        return list(row["scores"].values())

    for shape in ["{far}{near}Which can fly?", "___ can fly. {near}{far}", "{far}{near}___ can fly. {near}{far}"]:
        first, second = (scores(shape.format(near=filler, far=far)) for far in ("Ha. ", "Oh no. "))
        assert first == second and abs(first[0] - 0.5) > 1e-4
    with pytest.raises(InputError, match=r"the option 'The farmer .* is too long"):
        scores("Which can fly?", ["A stone", filler])
