"""Retrieval against section 2.1 of the paper, done the slow and obvious way."""

from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import clozes, facts

from knreader.data.cbt import read_cbt
from knreader.data.questions import pack_questions
from knreader.knowledge.facts import collect, select
from knreader.knowledge.retrieval import is_stop_word, lemma, retrieve
from knreader.knowledge.tables import load_facts


def lemmas_of(table):
    return [[set(map(lemma, node.split())) for node in (fact.subject, fact.object)] for fact in table]


def slowly(cloze, nodes, size):
    candidates = set(map(lemma, cloze.candidates))
    question = {lemma(word) for word in cloze.question if not is_stop_word(word)}
    story = {lemma(word) for sentence in cloze.story for word in sentence if not is_stop_word(word)}

    def weight(row):
        return sum(4 if n & candidates else 3 if n & question else 2 if n & story else 0 for n in nodes[row])

    chosen = []
    for column, wanted in enumerate(map(lemma, cloze.candidates)):
        taken = [row for row, _, _ in chosen]
        holding = [row for row, (s, o) in enumerate(nodes) if (wanted in s or wanted in o) and row not in taken]
        best = sorted(holding, key=lambda row: -weight(row))[: size // len(cloze.candidates)]
        chosen += [(row, weight(row), column) for row in best]
    return chosen


def quickly(asked, table, size):
    found = (array.tolist() for array in retrieve(pack_questions(asked), table, size))
    return [[fact for fact in zip(*row, strict=True) if fact[0] >= 0] for row in zip(*found, strict=True)]


@settings(max_examples=200)
@given(clozes, facts, st.integers(0, 40))
def test_equals_the_slow_version(asked, table, size):
    assert quickly(asked, collect(table), size) == [slowly(cloze, lemmas_of(table), size) for cloze in asked]


def test_equals_the_slow_version_on_conceptnet(real_data):
    asked = list(read_cbt(real_data("cbtest_NE_valid_2000ex.txt")))[::500]
    table = select(load_facts(real_data("conceptnet*.[tc]sv")), "selected")
    nodes, found = lemmas_of(table[row] for row in range(len(table))), quickly(asked, table, 100)
    assert found == [slowly(cloze, nodes, 100) for cloze in asked] and all(found)
