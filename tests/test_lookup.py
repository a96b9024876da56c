"""The search by words and by meaning. Unless a test says otherwise, a text's vector is the sum of its words'."""

import math
import sys
import zlib
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from conftest import shell
from hypothesis import given
from hypothesis import strategies as st

from knreader.core.readers import Fact, Question
from knreader.knowledge import lookup
from knreader.knowledge.facts import collect, fact_parts
from knreader.knowledge.lookup import Search, WordIndex, index_words, passages, terms

WORDS = "hen hens fox barn egg eats eating the Carol Carole".split()
phrases = st.lists(st.sampled_from(WORDS), min_size=1, max_size=4).map(" ".join)
TOLD = [f"Farmer {n} plays the drum and speaks Talic." for n in range(300)]
TOLD += ["Carol plays the harp.", "Carole plays the flute.", "Ostrel is on Brae.", "All of Brae speaks Vennish."]
TOLD += ["Gulls can fly.", "Robins can fly.", "Penguins cannot fly."]


@pytest.fixture(autouse=True)
def bag_of_words(monkeypatch):
    def embed(texts):
        vectors = np.full((len(texts), 384), 1e-3)
        for vector, text in zip(vectors, texts, strict=True):
            vector[[zlib.crc32(term.encode()) % 384 for term in terms(text)]] += 1
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    monkeypatch.setattr(lookup, "embed", embed)


@given(st.lists(st.tuples(phrases, phrases), min_size=1, max_size=12), phrases)
def test_the_index_is_bm25(pairs, asked):
    table = collect(Fact(subject, "IsA", object_) for subject, object_ in [*pairs, ("owl", "bird")])
    held, weights = [terms(f"{fact.subject} {fact.object}") for fact in table], {t: len(t) for t in terms(asked)}

    def slowly(own):
        holding = {term: sum(term in other for other in held) for term in own & weights.keys()}
        rarity = sum(weights[t] * math.log(1 + (len(held) - n + 0.5) / (n + 0.5)) for t, n in holding.items())
        return rarity / (1 + 1.5 * (0.9 + 0.1 * len(own) / np.mean(list(map(len, held)))))

    found = [slowly(held[row]) for row in WordIndex(index_words(table)).best(weights, 5)]
    assert found == pytest.approx(sorted(filter(None, map(slowly, held)), reverse=True)[:5], rel=1e-5)


@pytest.mark.parametrize("kept_as", ["a small table", "a large table", "its own"])
def test_the_deciding_facts_are_found_whatever_the_order_and_the_case(kept_as, monkeypatch):
    monkeypatch.setattr(lookup, "SMALL_TABLE", 10 if kept_as == "a large table" else 1000)
    Path("facts.txt").write_text("\n".join(TOLD))
    search = Search(None if kept_as == "its own" else Path("facts.txt"))

    def found(story, asked, *options):
        question = Question(1, story, asked, options, facts=() if search else tuple(map(Fact, TOLD)))
        shouted = replace(question, story=story.upper(), question=asked.upper())
        facts = search.facts_for(question)
        assert facts == search.facts_for(replace(shouted, options=tuple(map(str.upper, options[::-1]))))
        return [fact_parts(fact)["subject"] for fact in facts]

    assert found("", "Carole plays the ___.", "harp", "flute")[0] == "Carole plays the flute."
    assert found("", "What does Carol play?")[0] == "Carol plays the harp."
    assert found("", "What is spoken in Ostrel?")[:2] == ["Ostrel is on brae.", "All of brae speaks vennish."]
    assert found("It was cold. Pip is a penguin.", "Can Pip fly?", "Yes", "No")[0] == "Penguins cannot fly."
    assert found("Tom missed the bus.", "Why was Tom late?", "The bus", "The rain") == found("", "Is it?") == []


def test_a_table_does_not_raise_the_bar_for_a_questions_own_facts():
    own = Fact("hare", "CapableOf", "run fast")
    question = Question(1, "", "The quickest was the ___.", ("hare", "goose"), facts=(own,))
    large = collect(Fact("hare", "RelatedTo", f"thing {n}") for n in range(3000))
    assert Search(None).facts_for(question) == Search(large).facts_for(question) == [own]


def test_a_large_table_is_indexed_once_and_again_when_it_changes(monkeypatch):
    monkeypatch.setattr(lookup, "index_words", indexing := Mock(wraps=index_words))
    rows = "".join(f"grey stone number {n}\tAtLocation\tthe field number {n}\n" for n in range(5000))
    for thing, times in [("wall", 1), ("wall", 1), ("well", 2)]:
        Path("facts.tsv").write_text(f"{rows}zib\tAtLocation\t{thing}\n")
        found = Search(Path("facts.tsv")).facts_for(Question(1, "", "Where is a zib found?", ()))
        assert found[0] == Fact("zib", "AtLocation", thing) and indexing.call_count == times


@pytest.mark.parametrize("stop", [". ", " ", " .\n"])
def test_the_passages_fit_and_hold_the_answer_and_for_a_blank_the_end(stop):
    rain = ["The rain fell on the roof"] * 3000
    story = stop.join([*rain, "The key lay in the teapot", *rain, "Then Ann woke"])
    for asked in ("Where was the key?", "She took the key from the ___."):
        question = Question(1, story, asked, ("teapot", "roof"), tokenised="\n" in stop)
        spans = passages(question, 400, lambda text: len(text.split()))
        read, places = " ".join(story[start:end] for start, end in spans), np.ravel(spans)
        assert 300 < len(read.split()) <= 400 and all(np.diff(places) > 0)
        assert "key lay in the teapot" in read and read.endswith("Ann woke") == question.has_blank
    assert passages(question, len(story), len) == [(0, len(story))]


def test_triples_are_put_into_english_without_spacy_which_can_still_be_imported():
    program = "import sys, importlib.util as u; from knreader.knowledge.english import in_english;"
    program += "from knreader.knowledge.lookup import Fact; print(in_english(Fact('pen', 'UsedFor', 'write')),"
    program += "bool(u.find_spec('spacy')), *{'spacy', 'torch'} & set(sys.modules))"
    assert shell(sys.executable, "-c", program) == (0, "A pen is used for writing. True\n", "")
