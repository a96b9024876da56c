"""The fact-reader follows the facts that it is given, by exactly the votes that it shows."""

import json
import math
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, needs_spacy

from knreader.api import compare, evaluate
from knreader.ask import ask
from knreader.cloze.dataset import configure
from knreader.cloze.prepare import prepare
from knreader.core.files import InputError
from knreader.core.readers import Fact, Question, load_reader
from knreader.data.question_files import read_questions
from knreader.experiments.written_cases import read_cases
from knreader.knowledge.facts import collect
from knreader.knowledge.tables import fact_table
from knreader.votes.matching import WEIGHTS, Comparer, load_matchers, load_meanings

STORY = "A fox came to the barn, where a hen slept. The dog woke, and the fox ran."
QUESTION = "Next day the ___ laid an egg."
FACTS = ["hen, CapableOf, lay eggs", "fox, Desires, hen", "dog, CapableOf, bark", "horse, AtLocation, stable"]


def log_odds(found, one, other):
    return math.log(found.scores[one] / found.scores[other])


@pytest.mark.parametrize("candidates", [None, "fox,hen,dog"])
def test_the_hen_lays_the_egg_by_the_hens_fact(candidates):
    found = ask(STORY, QUESTION, candidates, model="fact-reader", kb=FACTS)
    first = found.evidence["facts"][0]
    assert found.answer == "hen" and first["object"] == "lay eggs" and first["removed"]["change"] < -0.5
    assert f"hen {first['votes']['hen']:+.1f}" in str(found) and "lay eggs" in found._repr_html_()


SIGNS = {
    "Dogs lay eggs.": 1,
    "dog, lays, eggs": 1,
    "Eggs are laid by dogs.": 1,
    "A dog can't swim, but it lays eggs.": 1,
    "A dog can't lay eggs.": -1,
    "No dog has ever laid an egg.": -1,
    "dog, NotCapableOf, lay eggs": -1,
    "dog, does not lay, eggs": -1,
}


def test_a_fact_votes_for_or_against_however_it_is_put():
    cases = [
        {"story": STORY, "question": question, "options": ["dog", "fox"], "facts": [fact], "answer": answers[sign < 0]}
        for question, answers in {QUESTION: ["dog", "fox"], "The ___ never laid an egg.": ["fox", "dog"]}.items()
        for fact, sign in SIGNS.items()
    ]
    assert min(row["scores"][row["answer"]] for row in evaluate(cases, "fact-reader")["rows"]) > 0.85


def test_votes_add_to_the_log_odds_and_grow_with_the_strength():
    silent, usual, set_ = (
        ask(STORY, QUESTION, "fox,hen,dog", model="fact-reader", kb=FACTS, fact_strength=s) for s in (0, None, 2)
    )
    gained = {
        found.evidence["strength"]: log_odds(found, "hen", "dog") - log_odds(silent, "hen", "dog")
        for found in (usual, set_)
    }
    votes = sum(fact["votes"].get("hen", 0) - fact["votes"].get("dog", 0) for fact in usual.evidence["facts"])
    strength = usual.evidence["strength"]
    assert gained == pytest.approx({strength: votes, 2: votes * 2 / strength}, abs=1e-4)
    assert silent.scores == pytest.approx(
        ask(STORY, QUESTION, "fox,hen,dog", model="fact-reader", kb=["An owl hoots."]).scores
    )


def test_a_fact_brings_its_word_among_the_proposed():
    story = " ".join(f"The {word} sat. The {word} ran." for word in "fox dog cat cow pig owl rat bat elk ape".split())
    story = f"A zib came. {story} The boy and the girl went home."
    assert "zib" not in ask(story, QUESTION, model="fact-reader", kb=["Owls hoot."]).scores
    assert ask(story, QUESTION, model="fact-reader", kb=["Zibs lay eggs."]).answer == "zib"


def by_votes(model, story, question, options, kb):
    "The answer of fact-reader or as-rte to a question with a blank."
    return ask(story, question, **{"options" if model == "as-rte" else "candidates": options}, model=model, kb=kb)


both_readers = pytest.mark.parametrize("model", ["fact-reader", pytest.param("as-rte", marks=needs_spacy)])
PANTRY = "There was bamboo in the shed, and some fish."
DECIDED = [  # a story, a question, the answer and its rival, and facts
    (PANTRY, "Pandas eat ___.", "bamboo fish", "Pandas eat bamboo. Seals eat fish. Otters eat fish. Herons eat fish."),
    ("We met Adel and Adele.", "___ played the harp.", "Adele Adel", "Adele plays the harp."),
    ("We met Adel and Adele.", "___ played the harp.", "Adel Adele", "Adel plays the harp."),
    ("We met William and Williams.", "___ baked a pie.", "Williams William", "Williams bakes pies."),
    ("We met Will and Tom.", "___ baked a pie.", "Will Tom", "Will bakes pies."),
    ("She counted 3, and then 6.", "An ant has ___ legs.", "6 3", "An ant has 6 legs. A stool has 3 legs."),
]


@both_readers
@pytest.mark.parametrize("story, question, options, facts", DECIDED)
def test_the_fact_that_ties_an_option_to_the_question_decides(model, story, question, options, facts):
    found = by_votes(model, story, question, options.split(), [facts])
    assert found.scores[options.split()[0]] > 0.85


IDLE = [
    (PANTRY, "Pandas eat ___.", "bamboo fish", "Seals eat fish."),
    ("A goat and a wolf came by.", "The ___ ate the grass.", "goat wolf", "Wolves eat meat."),
    ("The goat broke the gate with its horns. A bull ran.", "The ___ broke the gate with its horns.", "goat bull",
     "Bulls have horns."),
    ("A red dye called madder stains the wool.", "The red dye that stains is ___.", "madder wool", "Wool is red."),
]  # fmt: skip


@both_readers
@pytest.mark.parametrize("story, question, options, fact", IDLE)
def test_a_shared_verb_is_not_enough_and_the_story_comes_first(model, story, question, options, fact):
    told, untold = (by_votes(model, story, question, options.split(), kb) for kb in ([fact], []))
    assert told.scores == pytest.approx(untold.scores) and told.evidence["facts"][0]["votes"] == {}


@both_readers
def test_votes_do_not_add_up_and_a_removal_shows_its_true_effect(model):
    kb = ["Hens lay eggs.", "Hens lay brown eggs.", "Foxes like eggs.", "Foxes steal eggs.", "Foxes hide eggs."]
    found = by_votes(model, STORY, QUESTION, ["fox", "hen"], kb)
    evidence = found.evidence
    assert found.answer == "hen"
    assert sorted(one for fact in evidence["facts"] for one in fact["votes"]) == ["fox", "hen"]
    voters = evidence["facts"] + evidence["passages"]
    sums = {one: base + sum(v["votes"].get(one, 0) for v in voters) for one, base in evidence["story_scores"].items()}
    assert sums["hen"] - sums["fox"] == pytest.approx(log_odds(found, "hen", "fox"), abs=1e-4)
    for fact in evidence["facts"]:
        again = by_votes(model, STORY, QUESTION, ["fox", "hen"], [one for one in kb if one != fact["subject"]])
        assert fact["removed"]["change"] == pytest.approx(again.scores["hen"] - found.scores["hen"], abs=1e-5)


def test_a_fact_that_holds_the_question_still_decides_beside_a_long_story():
    story = STORY + " The rain fell on the roof all night, and the wind blew." * 200
    found = ask(story, "The ___ laid an egg.", "fox,hen", model="fact-reader", kb=FACTS)
    assert found.evidence["facts"][0]["votes"]["hen"] > 4


@pytest.mark.parametrize("kb", [[], ["Sailors catch fish.", "Seals swim and catch crabs."]])
def test_no_verb_and_no_word_of_the_question_is_proposed(kb):
    story = "Two sailors trapped a seal in a cage. They carried the saw home."
    found = ask(story, "The sailors caught the seals in a ___.", model="fact-reader", kb=kb)
    assert found.answer == "cage" and "saw" in found.scores
    assert not {"sailors", "seal", "trapped", "carried"} & set(found.scores)
    assert ask("An owl sat on a post.", "The owl sat on a ___.", model="fact-reader", kb=kb).scores == {"post": 1}


@pytest.mark.parametrize("model", ["fact-reader", "knreader", "sliding-window"])
def test_the_facts_that_were_read_can_be_handed_back(model):
    reader = load_reader(model, "choice" if model == "sliding-window" else "cloze", torch.device("cpu"))
    question = Question(1, STORY, QUESTION, ("fox", "hen"))
    [first] = reader.predict([question], fact_table(["Hens lay eggs.", "Owls hoot."]))
    again, bare = reader.predict([replace(question, facts=first.facts), question], collect([]))
    assert first.facts == again.facts == (Fact("hens lay eggs ."),) and bare.facts == ()
    assert again.probabilities == pytest.approx(first.probabilities, abs=1e-5)


def test_a_baseline_is_not_shown_a_fact_that_the_story_outranks():
    asked = "The goat broke the gate. A bull ran.", "Who broke the gate?"
    told, untold = (
        ask(*asked, options=["The goat", "A bull"], model="sliding-window", kb=kb)
        for kb in (["Bulls break gates."], [])
    )
    assert told.scores == untold.scores and told.evidence["facts"] == []


@needs_spacy
def test_the_small_readers_follow_the_development_cases():
    cases, right = read_questions(read_cases("development")), 0
    for model, asks in [("fact-reader", "cloze"), ("as-rte", "choice")]:
        own = [one for one in cases if one.has_blank == (asks == "cloze")]
        replies = load_reader(model, asks, torch.device("cpu")).predict(own)
        right += sum(one.answer == reply.option for one, reply in zip(own, replies, strict=True))
    assert right >= 0.83 * len(cases)


def test_facts_that_are_beside_the_point_were_measured_to_cost_two_points_at_most():
    for row in json.loads((ROOT / "results" / "measured" / "shipped_votes.json").read_text())["rows"]:
        assert row["No facts"] - min(row["ConceptNet"], row["The book"], row["30 irrelevant facts"]) <= 2.001, row


def test_the_strength_is_checked_at_every_door(cli):
    Path("story.txt").write_text(STORY)
    Path("facts.txt").write_text("\n".join(FACTS))
    row = {"story": STORY, "question": QUESTION, "options": ["fox", "hen"]}
    Path("one.jsonl").write_text(json.dumps(row))
    asking = "ask", "story.txt", "--question", QUESTION, "--candidates", "fox,hen", "--kb", "facts.txt"
    weak = json.loads(cli(*asking, "--fact-strength", "0.5", "--json").out)
    done = cli(
        "evaluate", "one.jsonl", "--model", "fact-reader", "--kb", "facts.txt", "--fact-strength", ".5", "--json"
    )
    assert json.loads(done.out)["rows"][0]["scores"] == pytest.approx(weak["scores"], abs=1e-5)
    assert all(cli(*asking, "--fact-strength", bad).refused("from 0 to") for bad in ("-1", "nan", "1e9"))
    assert cli(*asking, "--model", "knreader", "--fact-strength", "2").refused("fact-reader")
    with pytest.raises(InputError, match="must be a number"):
        evaluate([row], "fact-reader", FACTS, fact_strength="high")
    with pytest.raises(InputError, match="have a strength"):
        ask(STORY, "Who ran?", options=["fox", "hen"], model="sliding-window", fact_strength=1)


@pytest.mark.parametrize("question", ["A ___", "The ___ " + "laid eggs and " * 30])
@pytest.mark.parametrize("fact", ["The hen is not a fox!", "Hens " + "lay eggs " * 40])
def test_texts_with_no_words_to_match_or_very_many_are_answered(question, fact):
    assert sum(ask(STORY, question, "fox,hen", model="fact-reader", kb=[fact]).scores.values()) == pytest.approx(1)


def test_a_vote_does_not_depend_on_the_rest_of_the_batch():
    split = prepare(configure("smoke", model="fact-reader", data="sample")).splits["train"]
    comparer, matcher = Comparer(split, load_meanings(), torch.device("cpu")), load_matchers().facts
    rows = np.array(random.Random(0).sample(range(len(split)), 12))
    together = matcher(comparer(rows))
    assert together.abs().max() > 0.1
    torch.testing.assert_close(together, torch.cat([matcher(comparer(row)) for row in rows[:, None]]))


def test_a_case_is_scored_alike_alone_and_among_others():
    "Some of these have a word that is unlike every word of their question."
    cases = [one for one in read_questions(read_cases("development")) if one.has_blank]
    reader = load_reader("fact-reader", "cloze", torch.device("cpu"))
    for case, together in zip(cases, reader.predict(cases), strict=True):
        [alone] = reader.predict([case])
        assert alone.probabilities == pytest.approx(together.probabilities, abs=1e-5), case.id


def test_a_trained_fact_reader_shares_the_baselines_run_and_can_be_asked():
    found = compare(["as-reader", "fact-reader"], seeds=1, data="sample", budget=64, controls="exchanged")
    folders = sorted(path.parent for path in Path("runs").glob("*/model.safetensors"))
    assert ["as-reader" in folder.name for folder in folders] == [True, False, False] and len(found.table) == 3
    assert ask(STORY, QUESTION, "fox,hen", model=folders[1], kb=FACTS).answer == "hen"


def test_its_files_fit_in_8_mb():
    assert (
        sum((WEIGHTS / f"{name}.safetensors").stat().st_size for name in ("fact-reader", "matchers", "meanings")) < 8e6
    )
