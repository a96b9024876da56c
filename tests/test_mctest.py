"""The MCTest system: its data, its baselines, its rules and its shipped reader."""

import csv
import json
import math
import random
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, needs_spacy
from hypothesis import given
from hypothesis import strategies as st
from test_devices import CUDA, META, Strays

from knreader.core.files import InputError
from knreader.data import sources
from knreader.data.books import spacy_model
from knreader.data.mctest import by_story, mctest_questions, read_scores, read_snli, read_wikiqa
from knreader.data.text import NO_VECTORS
from knreader.mctest import entailment, selector, training
from knreader.mctest.baselines import EXTRAS, Passage, configure_choice, credit, distance
from knreader.mctest.features import load_parsed
from knreader.mctest.joint import SHIPPED, with_outputs
from knreader.mctest.runs import split_parsed
from knreader.mctest.statements import make_statements
from knreader.study.papers import SHIPPED_READER, subset
from knreader.study.results import load_results

SAMPLE = sources.SAMPLE / "choice" / "sample.dev.tsv"
ROWS = [line.split("\t") for line in SAMPLE.read_text().splitlines()]
ANSWERS = [line.split("\t") for line in SAMPLE.with_suffix(".ans").read_text().splitlines()]


def save(rows=ROWS, answers=ANSWERS, name="mine.tsv"):
    for path, table in [(Path(name), rows), (Path(name).with_suffix(".ans"), answers)]:
        path.write_text("".join("\t".join(row) + "\n" for row in table))
    return Path(name)


def test_mctest_has_its_published_counts(real_data):
    sizes = {"mc160": (70, 30, 60), "mc500": (300, 50, 150)}
    for name, counts in sizes.items():
        splits = [by_story(mctest_questions(real_data(f"{name}.{split}.tsv"))) for split in ("train", "dev", "test")]
        assert tuple(map(len, splits)) == counts
        assert {len(story) for stories in splits for story in stories} == {4}
        needs = Counter(one.needs for story in splits[2] for one in story)
        assert needs == {"mc160": {"one": 112, "multiple": 128}, "mc500": {"one": 272, "multiple": 328}}[name]


def test_wikiqa_and_snli_have_their_published_counts(real_data):
    for split, counts in {"train": (2118, 20_360, 1040), "dev": (296, 2733, 140), "test": (633, 6165, 293)}.items():
        found = read_wikiqa(real_data(f"WikiQA-{split}.tsv"))
        assert (len(found), sum(len(one.sentences) for one in found), sum(sum(one.answers) for one in found)) == counts
    assert [len(read_snli(real_data(f"snli_1.0_{split}.jsonl"))) for split in ("dev", "test")] == [9842, 9824]


def test_the_off_the_shelf_scores_give_their_published_accuracy(real_data):
    for name, published in {"mc160": 57.92, "mc500": 55.01}.items():
        answers = [one.answer for one in mctest_questions(real_data(f"{name}.test.tsv"))]
        found = credit(read_scores(real_data(f"{name}.test.scores")), np.array(answers))
        assert 100 * found.mean() == pytest.approx(published, abs=0.01)


WORDS = st.sampled_from("abcdef")


@given(st.lists(WORDS, min_size=2, max_size=30), st.sets(WORDS, min_size=1), st.sets(WORDS))
def test_window_and_distance_equal_their_slow_versions(words, asked, offered):
    wanted, passage = asked | offered, Passage(words)
    windows = (words[start : start + len(wanted)] for start in range(len(words)))
    best = max(sum(math.log(1 + 1 / words.count(w)) for w in window if w in wanted) for window in windows)
    gaps = [abs(i - j) for i, a in enumerate(words) for j, b in enumerate(words) if a in asked and b in offered - asked]
    assert passage.window(wanted) == pytest.approx(best)
    assert distance(passage, asked, offered) == (min(gaps) / (len(words) - 1) if gaps else 1)


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
def test_a_spreadsheets_file_reads_like_the_clean_one(separator):
    rows = [[*row[:2], f'"Hello," said Al. {row[2]}', *row[3:]] for row in ROWS]
    expected = [replace(one, place="") for one in mctest_questions(save(rows))]
    header = ["Id", "Notes", "Story", *(["Question", "A", "B", "C", "D"] * 4)]
    for name, table in {"saved.csv": [["My stories"], [], header, *rows], "saved.ans": ANSWERS}.items():
        with open(name, "w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([*table, [""] * 23])
    assert [replace(one, place="") for one in mctest_questions(Path("saved.csv"))] == expected


@pytest.mark.parametrize(
    ("rows", "answers", "words"),
    [
        ([ROWS[0], ROWS[1][:-1]], ANSWERS, ["mine.tsv, line 2", "22 cells"]),
        ([ROWS[0][:-1], ROWS[1]], ANSWERS, ["mine.tsv, line 1"]),
        ([ROWS[0], [*ROWS[1][:5], "", *ROWS[1][6:]]], ANSWERS, ["line 2", "cell 6 is empty"]),
        ([[*ROWS[0][:2], "word " * 100_001, *ROWS[0][3:]], ROWS[1]], ANSWERS, ["line 1", "limit of 100,000"]),
        (ROWS, [ANSWERS[0], ["A", "B", "E", "A"]], ["mine.ans, line 2", "A to D"]),
        ([ROWS[0][:2], ROWS[1]], ANSWERS, ["stories start on line 2"]),
        ([ROWS[0], ROWS[1][:-5]], ANSWERS, ["line 2 of mine.tsv"]),
        ([row[::-1] for row in ROWS], ANSWERS, ["line 1", "out of order"]),
        (ROWS, [["E", "B", "C", "X"], ANSWERS[1]], ["mine.ans, line 1"]),
        (ROWS, ANSWERS[:1], ["1 lines of answers", "2 stories"]),
    ],
)
def test_a_malformed_row_is_named(cli, rows, answers, words):
    assert cli("evaluate", save(rows, answers), "--model", "window-distance").refused(*words)


def test_other_mistakes_get_one_line(cli, monkeypatch):
    path = save()
    assert cli("evaluate", path, "--model", "frequency").refused("fills a blank", "as-rte")
    assert cli("evaluate", path, "--model", path).refused("not written by knreader")
    assert cli("train", "--model", "as-rte", "--facts", "5").refused("unknown setting 'facts'")
    monkeypatch.setattr("knreader.data.books.has_spacy_model", lambda: False)
    spacy_model.cache_clear()
    assert cli("evaluate", path, "--model", "as-rte").refused("python -m spacy download en_core_web_sm")
    path.with_suffix(".ans").unlink()
    assert cli("evaluate", path, "--model", "sliding-window").refused("mine.ans")


@pytest.mark.parametrize("model", ["sliding-window", "window-distance", pytest.param("as-rte", marks=needs_spacy)])
def test_the_order_of_the_options_never_changes_the_answer(cli, model):
    rng, answers = random.Random(0), set()
    rows = [[*row, "Who sang?", "Zed", "Yul", "Xan", "Wim"] for row in ROWS]  # the story can't tell these apart
    for _ in range(4):
        for row in rows:
            for start in range(4, len(row), 5):
                row[start : start + 4] = rng.sample(row[start : start + 4], 4)
        found = json.loads(cli("evaluate", save(rows, [["A"] * 5] * 2), "--model", model, "--json").out)
        options = [row[start : start + 4] for row in rows for start in range(4, len(row), 5)]
        answers.add(tuple(four["ABCD".index(one)] for four, one in zip(options, found["predictions"], strict=True)))
    assert len(answers) == 1


@needs_spacy
def test_any_question_gets_a_statement_that_holds_its_option():
    rng = random.Random(0)
    words = "who what which when why how many come did was is not n't Tom the hen ran in to , ? ___ 's there".split()
    asked = [(" ".join(rng.choices(words, k=rng.randint(1, 7))), ["zebras"], {"Tom"}) for _ in range(1500)]
    assert all("zebras" in statement for [statement] in make_statements(asked))


@needs_spacy
def test_a_trained_reader_answers_as_its_record_says(cli):
    record = json.loads(cli("train", "--model", "as-rte", "--extras", "matches,windows", "--json").out)
    found = json.loads(cli("evaluate", SAMPLE, "--model", f"runs/{record['name']}", "--json").out)
    assert record["data"]["kind"] == "sample" and found["accuracy"] == record["scores"]["valid"]["accuracy"]
    [teacher] = Path("runs").glob("*teacher*")
    assert cli("evaluate", SAMPLE, "--model", teacher).refused("only a part")


@needs_spacy
def test_the_shipped_reader_is_the_published_run(cli, real_data):
    found = json.loads(cli("evaluate", real_data("mc160.dev.tsv"), "--model", "as-rte", "--json").out)
    results = load_results(ROOT / "results", "cpu", "mctest")
    published = results.accuracy(SHIPPED_READER, "valid", subset("MC160")).each[0]
    assert 100 * found["accuracy"] == pytest.approx(published, abs=1) and SHIPPED.stat().st_size < 15_000_000


@needs_spacy
def test_word_overlap_finds_the_labelled_sentences_as_published(real_data):
    parsed = [one for size in (160, 500) for one in load_parsed(mctest_questions(real_data(f"mc{size}.dev.tsv")))]
    cues = [one.arrays["cues"] for one in parsed]
    scores = training.choice_scores([one.question for one in parsed], [one.answer for one in parsed], {})
    training.add_selection(scores, parsed, [{"selection": row} for row in cues], np.concatenate(cues))
    labelled = scores.flags["labelled"]
    assert (labelled.sum(), scores.flags["overlap fails"].sum()) == (139, 44)
    for view, top in {"chance": 7.0, "overlap": 56.7, "earliest overlap": 60.4, "teacher": 56.7}.items():
        assert 100 * scores.right[view][labelled].mean() == pytest.approx(top, abs=0.05)


@needs_spacy
def test_official_statements_follow_their_options():
    data = sources.data_folder()
    data.mkdir(exist_ok=True)
    told = [[cell if n < 4 or n % 5 == 3 else f"Say {cell}" for n, cell in enumerate(row)] for row in ROWS]
    for size in (160, 500):
        shutil.copy(SAMPLE, data / f"mc{size}.dev.tsv")
        shutil.copy(SAMPLE.with_suffix(".ans"), data / f"mc{size}.dev.ans")
        save(told, name=data / f"mc{size}.dev.statements.tsv")
    config = configure_choice(data="official", statements="official")
    first = split_parsed(config, "valid")[0]
    assert [" ".join(one) for one in first.statements] == [f"Say {option}" for option in first.options]
    save(told[:1], name=data / "mc500.dev.statements.tsv")
    with pytest.raises(InputError, match=r"not the statements of mc500\.dev"):
        split_parsed(config, "valid")


def losses_of_the_networks(device, monkeypatch):
    "One batch's loss for the teacher, the entailment model, and the joint reader with each, with its backward pass."
    losses, settings = [], {"preset": "smoke", "extras": ",".join(EXTRAS), "dropout": 0}

    def one_step(model, config, batches, loss_of, *_, **__):
        model.train()
        (loss := loss_of(batches(np.random.default_rng(0))[0])).backward()
        losses.append(loss.detach())

    for module in (selector, entailment, training):
        monkeypatch.setattr(module, "fit", one_step)
    wikiqa = selector.load_candidates(SAMPLE.with_name("selection.tsv"))
    snli = entailment.load_pairs(SAMPLE.with_name("entailment.jsonl"))
    teacher, _ = selector.train_teacher(
        configure_choice(model="teacher", **settings), wikiqa, wikiqa, NO_VECTORS, device
    )
    rte, _ = entailment.train_entailment(
        configure_choice(model="entailment", **settings), snli, snli, NO_VECTORS, device
    )
    parsed = with_outputs(load_parsed(mctest_questions(SAMPLE)))
    for external in (teacher, rte):
        training.train_joint(
            training.new_joint(configure_choice(**settings), parsed, NO_VECTORS).to(device), parsed, external
        )
    return torch.stack(losses)


@needs_spacy
def test_the_networks_stay_on_their_device(monkeypatch):
    with Strays() as strays:
        losses = losses_of_the_networks(META, monkeypatch)
    assert not strays.found and losses.device == META and len(losses) == 4


@needs_spacy
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
def test_the_networks_on_cuda(monkeypatch):
    on_cpu, on_cuda = (losses_of_the_networks(device, monkeypatch) for device in (torch.device("cpu"), CUDA))
    torch.testing.assert_close(on_cuda.cpu(), on_cpu, rtol=0.01, atol=0.01)
