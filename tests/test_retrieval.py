"""Retrieval against section 2.1 of the paper, done the slow and obvious way."""

from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import clozes, facts

from knreader.data.cbt import pack_questions, read_cbt
from knreader.data.text import is_stop_word, lemma
from knreader.knowledge.facts import collect, select
from knreader.knowledge.retrieval import retrieve
from knreader.knowledge.tables import load_facts


def lemmas_of(table):
    return [[set(map(lemma, node.split())) for node in (fact.subject, fact.object)] for fact in table]


def slowly(cloze, nodes, size, first="candidates"):
    candidates = set(map(lemma, cloze.options))
    question = {lemma(word) for word in cloze.question.split() if not is_stop_word(word)}
    story = {lemma(word) for word in cloze.story.split() if not is_stop_word(word)}

    def weight(row, wanted):
        weights = [4 if n & candidates else 3 if n & question else 2 if n & story else 0 for n in nodes[row]]
        other = int(wanted in nodes[row][0])
        return 4 + 5 if first == "question" and nodes[row][other] & (question - candidates) else sum(weights)

    chosen = []
    for column, wanted in enumerate(map(lemma, cloze.options)):
        taken = [row for row, _, _ in chosen]
        holding = [row for row, (s, o) in enumerate(nodes) if (wanted in s or wanted in o) and row not in taken]
        best = sorted(holding, key=lambda row: -weight(row, wanted))[: size // len(cloze.options)]
        chosen += [(row, weight(row, wanted), column) for row in best]
    return chosen


def quickly(asked, table, size, first="candidates"):
    found = (array.tolist() for array in retrieve(pack_questions(asked), table, size, first))
    return [[fact for fact in zip(*row, strict=True) if fact[0] >= 0] for row in zip(*found, strict=True)]


@settings(max_examples=200)
@given(clozes, facts, st.integers(0, 40), st.sampled_from(["candidates", "question"]))
def test_equals_the_slow_version(asked, table, size, first):
    table = collect(table)  # which drops repeats
    expected = [slowly(cloze, lemmas_of(table), size, first) for cloze in asked]
    assert quickly(asked, table, size, first) == expected


def test_equals_the_slow_version_on_conceptnet(real_data):
    asked = list(read_cbt(real_data("cbtest_NE_valid_2000ex.txt")))[::500]
    table = select(load_facts(real_data("conceptnet*.[tc]sv")), "selected")
    nodes, found = lemmas_of(table), quickly(asked, table, 100)
    assert found == [slowly(cloze, nodes, 100) for cloze in asked] and all(found)
