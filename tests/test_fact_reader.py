"""The fact-reader follows the facts that it is given, by exactly the votes that it shows."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from knreader.api import compare, evaluate
from knreader.ask import ask
from knreader.cloze.dataset import configure
from knreader.cloze.prepare import prepare
from knreader.core.files import InputError
from knreader.core.readers import load_reader
from knreader.data.question_files import read_questions
from knreader.experiments.written_cases import read_cases
from knreader.votes.matching import WEIGHTS, Comparer, load_matchers, load_meanings

STORY = "A fox came to the barn, where a hen slept. The dog woke, and the fox ran."
QUESTION = "Next day the ___ laid an egg."
FACTS = ["hen, CapableOf, lay eggs", "fox, Desires, hen", "dog, CapableOf, bark", "horse, AtLocation, stable"]


def log_odds(found, one, other):
    return math.log(found.scores[one] / found.scores[other])


@pytest.mark.parametrize("candidates", [None, "fox,hen,dog"])
def test_the_hen_lays_the_egg_by_the_hens_fact(candidates):
    found = ask(STORY, QUESTION, candidates, kb=FACTS)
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
    silent, usual, set_ = (ask(STORY, QUESTION, "fox,hen,dog", kb=FACTS, fact_strength=s) for s in (0, None, 2))
    gained = {
        found.evidence["strength"]: log_odds(found, "hen", "dog") - log_odds(silent, "hen", "dog")
        for found in (usual, set_)
    }
    votes = sum(fact["votes"].get("hen", 0) - fact["votes"].get("dog", 0) for fact in usual.evidence["facts"])
    strength = usual.evidence["strength"]
    assert gained == pytest.approx({strength: votes, 2: votes * 2 / strength}, abs=1e-4)
    assert silent.scores == pytest.approx(ask(STORY, QUESTION, "fox,hen,dog", kb=["An owl hoots."]).scores)


def test_a_fact_brings_its_word_among_the_proposed():
    story = " ".join(f"The {word} sat. The {word} ran." for word in "fox dog cat cow pig owl rat bat elk ape".split())
    story = f"A zib came. {story} The boy and the girl went home."
    assert "zib" not in ask(story, QUESTION, kb=["Owls hoot."]).scores
    assert ask(story, QUESTION, kb=["Zibs lay eggs."]).answer == "zib"


def test_a_crowd_of_strong_facts_gets_a_warning(capsys):
    kb = [f"The {animal} has {count} feathers." for animal in ("fox", "hen") for count in range(20)]
    row = {"story": STORY, "question": QUESTION, "options": ["fox", "hen"]}
    for strength in (None, 1):
        evaluate([row], "fact-reader", kb, fact_strength=strength)
        assert ("many facts vote" in capsys.readouterr().err) == (strength is None)
    assert "many facts vote" in ask(STORY, QUESTION, "fox,hen", kb=kb).evidence["notes"][0]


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
    assert sum(ask(STORY, question, "fox,hen", kb=[fact]).scores.values()) == pytest.approx(1)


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
