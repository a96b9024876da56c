"""The default reader, with the real language model, on questions as people ask them."""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, shell

from knreader.api import ask, evaluate
from knreader.core.readers import DEFAULT_MODEL, Question, load_reader
from knreader.experiments.written_cases import read_cases
from knreader.knowledge.lookup import Search
from knreader.knowledge.tables import fact_table

FARM = "The dog slept by the hen. A fox came. The dog woke, and the dog chased the fox."
PETS = "Omar kept two goats and an ostrich called Bea.\n\nBea was afraid of the goats. Omar sold one goat to Jill."
DIETS = ["Rabbits eat clover.", "Hawks eat mice.", "Owls eat mice.", "Stoats eat mice."]
downloads = pytest.mark.skipif(not os.environ.get("KNREADER_TEST_DOWNLOADS"), reason="needs KNREADER_TEST_DOWNLOADS=1")


def scores_of(story, question, options, facts):
    "What `ask` answers, with none of the readings that only its evidence needs."
    reader, asked = load_reader(DEFAULT_MODEL, "any", "cpu"), Question(1, story, question, tuple(options))
    return reader.explain(asked, fact_table(facts) if facts else None, effects=False)[0]


@pytest.mark.parametrize(
    ("story", "question", "options", "facts", "answer"),
    [
        (FARM, "Next day the ___ laid an egg.", [], ["Hens lay eggs."], "hen"),
        ("", "What do rabbits eat?", ["mice", "clover"], DIETS, "clover"),
        (PETS, "Can Bea fly?", ["Yes", "No"], ["Ostriches cannot fly."], "No"),
        (PETS, "Can an ostrich fly?", ["Yes", "No"], ["Ostriches can fly."], "Yes"),
        (PETS, "How many toes has an ostrich?", ["2", "3", "4"], ["An ostrich has two toes."], "2"),
        (PETS, "Who bought a goat?", [], DIETS, "Jill"),
        ("A fox came to the barn.", "Next day the hen laid an ___.", [], ["Hens lay eggs."], "egg"),
        (
            "Tom had a red ball. He gave the ball to Ann in the garden. Ann was happy, and her dog barked.",
            "Tom gave Ann the ball, so now ___ has it.",
            [],
            [],
            "Ann",
        ),
        ("Will came first in the race, and Sam last.", "The winner was ___.", [], [], "Will"),
        (
            "",
            "What is a baby puffin called?",
            [],
            ["Puffin chicks are known as pufflings.", "Dolphins live in groups called pods."],
            "pufflings",
        ),
        ("We met Dan and Dana.", "Then ___ sang.", ["Dan", "Dana"], ["Dana sings well."], "Dana"),
    ],
)
def test_small_questions(story, question, options, facts, answer):
    scores = scores_of(story, question, options, facts)
    assert max(scores, key=scores.get) == answer


@pytest.mark.parametrize("half", ["development", "unseen"])
def test_the_search_finds_the_deciding_facts_of_the_ordinary_cases(half):
    found = []
    for case in read_cases(f"ordinary_{half}"):
        asked = Question(1, case["story"], case["question"], tuple(case.get("options", ())))
        read = Search(fact_table(case["facts"])).facts_for(asked)
        found += [fact in read for text in case["deciding"] for fact in fact_table([text])]
    assert len(found) > 50 and sum(found) > 0.9 * len(found)


@downloads
@pytest.mark.parametrize("half", ["development", "unseen"])
def test_the_ordinary_cases_get_their_published_answers(half):
    "Two of each kind; exp_written_cases asks them all. Another processor's rounding may turn one."
    published = json.loads((ROOT / "results" / "measured" / "ordinary_cases.json").read_text())["halves"][half]
    answers, lost = dict(zip(published["id"], published["answers"]["Default reader"], strict=True)), []
    for case in sorted(read_cases(f"ordinary_{half}"), key=lambda case: case["kind"])[::6]:
        scores = scores_of(case["story"], case["question"], case.get("options", ()), case["facts"])
        given, right = (
            max(scores, key=scores.get),
            "|".join(map(re.escape, [case["answer"], *case.get("accepted", [])])),
        )
        if answers[case["id"]] == case["answer"] and not re.fullmatch(rf"(\w{{1,5}} )?({right})", given, re.I):
            lost.append(case["id"])
    assert len(lost) <= 1, lost


def test_a_name_from_a_fact_is_copied_as_it_was_written():
    assert ask(None, "What is the capital of Zog?", kb=["The capital of Zog is New Plimbury."]).answer == "New Plimbury"


@pytest.mark.parametrize("options", [("AA", "Aa", "aa"), ("tea", "ale", "rum", "both a and c")])
def test_options_that_their_capitals_or_their_places_tell_apart_stay_as_they_are(options, monkeypatch):
    reader, seen = load_reader("lm:toy-t5", "any", "cpu"), []
    monkeypatch.setattr(reader, "read", lambda told: seen.append(told.options) or np.ones(len(options)))
    reader.predict([Question(1, "", "Which?", options)])
    assert seen == [options]


def test_order_and_letter_case_change_nothing_and_evaluate_agrees():
    question, options, kb = "What do rabbits eat?", ["mice", "clover", "goats"], DIETS[:1]
    found, turned = (
        ask(PETS, question, options=options, kb=kb),
        ask(PETS.upper(), question.lower(), options=options[::-1], kb=kb),
    )
    [row] = evaluate([{"story": PETS, "question": question, "options": options}], kb=kb)["rows"]
    assert found.scores == turned.scores == row["scores"] and found.evidence["model"] == DEFAULT_MODEL


def test_the_evidence_is_what_happens_without_the_fact():
    kb = ["A blicket can fly.", "Iron rusts."]
    found, bare = (ask(None, "Which can fly?", options=["a wug", "a blicket"], kb=given) for given in (kb, []))
    [fact] = found.evidence["facts"]
    assert fact["removed"]["change"] == pytest.approx(bare.scores["a blicket"] - found.scores["a blicket"])
    assert found.answer == "a blicket" and found.evidence["unused_facts"] == 1
    assert bare.evidence["unsupported"] and not found.evidence["unsupported"]


@pytest.mark.parametrize("model", [None, "lm:toy"])
def test_of_a_long_story_the_part_that_matters_is_read(model):
    story = "The ring lay in the flour bin. A jug stood near. " + "Snow fell on the fields and the stream froze. " * 300
    found = ask(story, "She found the ring in the ___.", "jug,flour bin", model=model)
    assert found.evidence["read"][0]["start"] == 0 and (model or found.answer == "flour bin")


def test_text_that_the_model_cannot_read_gets_a_warning():
    assert "doesn't know many" in ask("狐狸来了。", "谁来了?", options=["狐狸", "母鸡"]).evidence["notes"][0]


def test_it_starts_without_the_heavy_libraries():
    Path("facts.txt").write_text("Hens lay eggs.")
    program = (
        "import sys; from knreader.ask import ask; ask('A hen sat.', 'Who sat?', kb='facts.txt'); print(*sys.modules)"
    )
    loaded = set(shell(sys.executable, "-c", program).out.split())
    assert "ctranslate2" in loaded and not {"torch", "transformers", "nltk", "huggingface_hub"} & loaded
