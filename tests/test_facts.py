"""Facts as people write them: sentences, lists, odd tables, and candidates of several words."""

import gzip
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import needs_spacy

from knreader.api import ask, compare, evaluate
from knreader.cloze.dataset import configure
from knreader.cloze.prepare import prepare, with_facts
from knreader.core.files import InputError
from knreader.knowledge.search import facts_about
from knreader.knowledge.tables import load_facts

STORY, QUESTION = "An otter swam to the weir, where a heron stood.", "The ___ flew."
MARSH, FISH = ("heron", "AtLocation", "marsh"), ("otter", "Desires", "fish")
ROWS = "heron,AtLocation,marsh\notter,Desires,fish\n"
WUG, WUG_FACT = "A wug swims, dives, and floats.", ("a wug swims , dives , and floats .", "", "")
FLY, SWIM = ("herons fly .", "", ""), ("otters swim .", "", "")
DUMP = '"/a/[/r/AtLocation/,/c/en/heron/,/c/en/marsh/]",/r/AtLocation,/c/en/heron,/c/en/marsh,"{""dataset"": ""/d/x""}"'
MAMMAL = ("otter", "_hypernym", "sea mammal")
GENERICS = """SOURCE\tTERM\tQUANTIFIER\tGENERIC SENTENCE\tSCORE
Web\theron\t\tHerons fly.\t0.9
Web\totter\t{"frequency": "often"}\tOtters swim.\t0.5
"""
RDF = """<http://example.org/c/en/heron/n> <http://example.org/r/AtLocation> <http://example.org/places#Mar%73h> .
<urn:otter> <urn:desires> "fish" . # a comment
"""


def read(text):
    Path("kb").write_bytes(text.encode())
    return [fact[:3] for fact in load_facts(Path("kb"))]


@pytest.mark.parametrize(
    ("text", "facts", "told"),
    [
        ("relation,entity1,entity2\nAtLocation,heron,marsh\nDesires,otter,fish", [MARSH, FISH], ""),
        ("rel;word1;word2;weight\neats;otter;fish;2", [("otter", "eats", "fish")], ""),
        ("# object,relation,subject\nmarsh,AtLocation,heron", [MARSH], ""),
        ("#,subject,relation,object\n#1,heron,AtLocation,marsh", [MARSH], ""),
        ('{"subject": "heron", "relation": "AtLocation", "object": "marsh"}\n"Otters swim."', [MARSH, SWIM], ""),
        (json.dumps([MARSH, FISH], indent=2), [MARSH, FISH], ""),
        (json.dumps(["Herons fly.", "Otters swim.", WUG]), [FLY, SWIM, WUG_FACT], ""),
        (ROWS + "# heron,CapableOf,bark\n// and so on", [MARSH, FISH], "line 3: left out a comment"),
        ("hen, CapableOf lay eggs\n" + ROWS, [MARSH, FISH], "line 1: left out a title: 'hen, CapableOf lay eggs'"),
        ("heron - AtLocation - marsh\notter,Desires,fish", [MARSH, FISH], ""),
        ("heron - AtLocation - marsh\notter – Desires – fish", [MARSH, FISH], ""),
        ("heron,AtLocation,marsh, lake", [MARSH], "line 1: left out the cells after the third: 'lake'"),
        ("Our pond.\nCollected by Ann, in May.\n" + ROWS, [MARSH, FISH], "left out a title: 'Our pond.', and 1 more"),
        (f"uri,relation,start,end,info\n{DUMP}", [MARSH], "line 1: left out a title or a header"),
        ("(heron, AtLocation, marsh)\n(otter, Desires, fish)", [MARSH, FISH], ""),
        (f"{MARSH},\n{FISH},", [MARSH, FISH], ""),
        (ROWS + "% heron,CapableOf,bark\n-- otter,CapableOf,fly", [MARSH, FISH], "line 3: left out a comment"),
        (f"```csv\n{ROWS}```", [MARSH, FISH], "line 1: left out a comment: '```csv', and 1 more"),
        ("heron,At\xadLocation,\x1b[32mmarsh\x1b[0m\notter,Desires,fish\0", [MARSH, FISH], ""),
        ("\x1b[32mHerons fly.\x1b[0m\nOt\u200bters swim.", [FLY, SWIM], ""),
        (WUG, [WUG_FACT], ""),
        (ROWS + WUG, [MARSH, FISH, WUG_FACT], ""),
        (f"subject,relation,object\n{WUG}", [WUG_FACT], ""),
        (f"Herons fly.\n{ROWS}Otters swim.", [FLY, MARSH, FISH, SWIM], ""),
        (f'\r\n"herons fly"\r\n"{WUG}"\r\n', [FLY, WUG_FACT], ""),
        ("heron.n.01\tAtLocation\tmarsh.n.02\notter.n.01\t_hypernym\tsea_mammal.n.01", [MARSH, MAMMAL], ""),
        (GENERICS, [FLY, SWIM], ""),
        ("url,fact,votes\nx,Herons fly.,3\ny,Otters swim.,1", [FLY, SWIM], ""),
        ("book,holds,text\notter,Desires,fish", [("book", "holds", "text"), FISH], ""),
        (RDF, [MARSH, FISH], ""),
        (RDF + '<urn:otter> <urn:desires> "poisson"@fr .', [MARSH, FISH], "line 3: left out another language"),
        (RDF + "_:b1 <urn:desires> <urn:fish> .", [MARSH, FISH], "line 3: left out a blank node"),
        ("Herons fly. Otters swim.", [FLY, SWIM], ""),
        ("1. Herons fly.\n- Otters swim.", [FLY, SWIM], ""),
        ("id;text;remarks\n1;Herons fly.;checked", [FLY], ""),
        ("Herons fly.,,\n,,\nOtters swim.,,", [FLY, SWIM], ""),
        (f'id,sentence\n1,Herons fly.\n2,"{WUG}"', [FLY, WUG_FACT], ""),
        ("Pond facts\n\nHerons fly.\nOtters swim.", [FLY, SWIM], "line 1: left out a title"),
        ("Herons fly.\nOtters swim, dive, play.", [FLY, ("otters swim , dive , play .", "", "")], ""),
    ],
)
def test_a_file_is_read_rightly_and_what_is_left_out_is_named(text, facts, told, capsys):
    assert read(text) == facts
    said = capsys.readouterr().err
    assert told in said and bool(told) == bool(said)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hen, CapableOf lay eggs", "expected subject, relation and object"),
        (ROWS + "hen, CapableOf lay eggs", "line 3: expected 3 columns"),
        ("Herons fly.\nOtters swim.\nhen, CapableOf lay eggs", "line 3: expected 3 columns"),
        ("subject,relation,object,\nbow,UsedFor,hunting, fishing", "line 2: expected 3 columns, and found 4"),
        ("relation,first,second,weight\neats,otter,fish,2", "line 1: in the header, name the columns"),
        ('{"subject": "heron", "object": "marsh"}', "line 1: expected subject, relation and object"),
        ('id,sentence\n1,"Herons fly,\nand so do owls."', "line 3: .* line break"),
        ("# nothing yet", "holds no facts"),
        ("PAR1\x15\x04", "Parquet file is damaged"),
        (RDF[:-30], "line 2: not valid N-Triples"),
        ("@prefix : <urn:> .\n:otter :desires :fish .", "line 1: not valid N-Triples, the one form of RDF"),
        ("Herons " + "really " * 100 + "fly.", "line 1: a sentence is over the limit"),
    ],
)
def test_what_cannot_be_read_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("columns", "facts"),
    [
        ({"object": ["marsh", "fish"], "subject": ["heron", "otter"], "rel": ["AtLocation", "Desires"]}, [MARSH, FISH]),
        ({"head": ["None"], "relation": ["equals"], "tail": [0]}, [("none", "equals", "0")]),
        ({"id": [1, 2], "fact": ["Herons\nfly.", WUG]}, [FLY, WUG_FACT]),
        ({"sentence": ["Herons fly.", None, WUG]}, [FLY, WUG_FACT]),
    ],
)
def test_a_workbook_and_a_parquet_file_give_their_facts(columns, facts):
    pd.DataFrame(columns).to_excel("kb.xlsx", index=False, startrow=1)
    pd.DataFrame(columns).to_parquet("kb.parquet")
    for name in ["kb.xlsx", "kb.parquet"]:
        assert [fact[:3] for fact in load_facts(Path(name))] == facts


def test_a_flawed_workbook_is_refused_with_its_cause():
    pd.DataFrame([MARSH, ("otter", "Desires", None)]).to_excel("kb.xlsx", header=False, index=False, startrow=2)
    with pytest.raises(InputError, match="line 4: the object is empty"):
        load_facts(Path("kb.xlsx"))
    with zipfile.ZipFile("kb.docx", "w") as book:
        book.writestr("word/document.xml", "<document/>")
    with pytest.raises(InputError, match="not an Excel workbook"):
        load_facts(Path("kb.docx"))


@pytest.mark.parametrize("by_stamp", [False, True])
def test_a_table_that_is_edited_with_its_size_and_time_kept_is_read_anew(by_stamp, monkeypatch):
    for module in ["tables", "search"]:
        monkeypatch.setattr(f"knreader.knowledge.{module}.WORTH_CACHING", 0)
    if by_stamp:  # as for a large file that was saved a while ago
        monkeypatch.setattr("knreader.core.cache.QUICKLY_HASHED", 0)
        monkeypatch.setattr("knreader.core.cache._TICK", -1)
    (path := Path("kb.csv")).touch()
    for place in ["marsh", "reeds"]:
        last_change = path.stat().st_ctime_ns
        while path.stat().st_ctime_ns == last_change:
            path.write_text(f"heron,AtLocation,{place}")
            os.utime(path, (1e9, 1e9))
        assert [fact.object for fact in facts_about(["heron"], path)] == [place]


def test_what_older_rules_made_of_a_table_is_not_reused(monkeypatch):
    for name in ["knowledge.tables.WORTH_CACHING", "knowledge.search.WORTH_CACHING", "cloze.prepare._MANY"]:
        monkeypatch.setattr(f"knreader.{name}", 0)
    (path := Path("kb.tsv")).write_text("heron.n.01\tAtLocation\tmarsh.n.01\n")
    rows = [f"{STORY} Day {n}.\t{QUESTION}\totter|heron\theron\n" for n in range(3)]
    Path("mine.tsv").write_text("story\tquestion\toptions\tanswer\n" + "".join(rows))
    config = configure("smoke", model="knreader", questions="mine.tsv", kb=str(path))

    def derived():
        split = prepare(config).splits["train"]
        memory = with_facts(split.questions, path, config, whole=True)
        tables = load_facts(path), facts_about(["heron"], path), memory.facts, split.facts
        return [MARSH in [fact[:3] for fact in table] for table in tables]

    with monkeypatch.context() as older:
        older.setattr("knreader.knowledge.facts.node_name", str)
        for module in ["knowledge.tables", "knowledge.search", "cloze.prepare"]:
            older.setattr(f"knreader.{module}.FACT_RULES", 1)
        assert derived() == [False] * 4
    assert derived() == [True] * 4


def test_a_colour_code_is_no_comment():
    found = read("#add more, and sort them\n#FF0000,IsA,red\n#fff,IsA,white\n#00f,IsA,blue\n")
    assert [subject for subject, _, _ in found] == ["#ff0000", "#fff", "#00f"]


def test_standard_input_is_read_as_a_file_is(monkeypatch):
    monkeypatch.setattr("knreader.core.files.MAX_TEXT", 10)  # the limit of a story is not that of a table
    Path("piped").write_bytes(gzip.compress(ROWS.encode()))
    with open("piped") as piped:
        monkeypatch.setattr("sys.stdin", piped)
        assert [fact[:3] for fact in load_facts(Path("-"))] == [MARSH, FISH]


def test_many_sentences_are_indexed_once_and_their_notes_are_said_every_time(capsys):
    lines = [f"The thing{n} {'lies far away and ' * 20} is lost." for n in range(600)] + ["Herons fly."]
    Path("many.txt").write_text("\n".join(["# a comment", *lines]))
    for kb in ["many.txt", lines]:
        for first in [True, False]:
            [fact] = ask(STORY, QUESTION, "otter,heron", model="fact-reader", kb=kb).evidence["facts"]
            said = capsys.readouterr().err
            assert (fact["subject"], "Indexing" in said, "a comment" in said) == ("Herons fly.", first, kb != lines)


def test_facts_in_memory_equal_those_in_a_file():
    Path("kb.txt").write_text(ROWS + "Herons fly.")
    clean = ask(STORY, QUESTION, "otter,heron", model="fact-reader", kb="kb.txt")
    assert "Herons fly." in str(clean) and "heron - AtLocation - marsh" in str(clean)
    frame = pd.DataFrame([MARSH, FISH], columns=["head", "relation", "tail"])
    row = {"story": STORY, "question": QUESTION, "options": ["otter", "heron"]}
    for kb in [[MARSH, FISH, "herons fly"], pd.concat([frame, pd.DataFrame({"sentence": ["Herons fly."]})])]:
        assert ask(STORY, QUESTION, "otter,heron", model="fact-reader", kb=kb) == clean
        assert evaluate([row], clean.evidence["model"], kb)["rows"][0]["scores"] == pytest.approx(clean.scores)
    [own] = evaluate([row | {"facts": [MARSH, FISH, "Herons fly."]}], clean.evidence["model"])["rows"]
    assert own["scores"] == pytest.approx(clean.scores)


def test_compare_keeps_a_copy_of_facts_in_memory():
    found = compare("knreader", seeds=1, data="sample", budget=32, kb=["A key opens a door.", MARSH])
    [copy] = Path("runs/facts").iterdir()
    assert str(copy) in found.runs["command"][0] and len(load_facts(copy)) == 2


def test_a_candidate_may_be_several_words():
    story, question = "In New York we had ice cream, and cream. Ice cream is dear there.", "The ___ melted."
    options, kb = ["Ice Cream", "cream", "New York"], ["Ice creams melt.", "Ice is cold.", "new york, IsA, city"]
    counted = ask(story, question, options, model="frequency")
    assert counted.scores == {"Ice Cream": 0.5, "cream": 0.25, "New York": 0.25}

    found = ask(story, question, options, model="fact-reader", kb=kb)
    shaded = [story[one["start"] : one["end"]] for one in found.evidence["attention"]]
    assert shaded == ["New York", "ice cream", "cream", "Ice cream"] and "_" not in str(found)
    assert {fact["subject"] for fact in found.evidence["facts"]} == {"Ice creams melt.", "new york"}
    [row] = evaluate([{"story": story, "question": question, "options": options}], found.evidence["model"], kb)["rows"]
    assert row["scores"] == pytest.approx(found.scores)


OPTIONS, WHICH = ["a wug", "a blicket"], "Which can fly?"


@needs_spacy
@pytest.mark.parametrize("story", ["", "Tom had a wug and a blicket."])
def test_a_choice_follows_its_fact_and_says_so(story):
    for flier, other in [OPTIONS, OPTIONS[::-1]]:
        kb = [f"{flier} can fly.", (other[2:], "CapableOf", "swim"), "Hens peck."]
        found = ask(story, WHICH, options=OPTIONS, model="as-rte", kb=kb)
        first, second = found.evidence["facts"]
        assert found.answer == flier and first["subject"] == kb[0].capitalize() and second["object"] == "swim"
        assert kb[0].capitalize() in found._repr_html_()
        for effect, kept in [(first["removed"], kb[1:]), (found.evidence["no_facts"], kb[2:])]:
            again = ask(story, WHICH, options=OPTIONS, model="as-rte", kb=kept)
            assert effect["change"] == pytest.approx(again.scores[flier] - found.scores[flier], abs=1e-4)
        row = {"story": story, "question": WHICH, "options": OPTIONS}
        for rows, given in [([row], kb), ([row | {"facts": kb}], None)]:
            assert evaluate(rows, found.evidence["model"], given)["predictions"] == [flier]


@needs_spacy
def test_the_votes_on_a_choice_add_up_whatever_the_order_and_the_case():
    story, kb = "Tom had a wug. The blicket flew off.", ["Wugs cannot fly.", ("blicket", "CapableOf", "fly")]
    found = ask(story, WHICH, options=OPTIONS, kb=kb, fact_strength=2)
    voters, from_story = found.evidence["facts"] + found.evidence["passages"], found.evidence["story_scores"]
    odds = np.exp([from_story[one] + sum(voter["votes"].get(one, 0) for voter in voters) for one in OPTIONS])
    assert list(odds / odds.sum()) == pytest.approx(list(found.scores.values())) and found.evidence["strength"] == 2
    turned = ask(story.upper(), WHICH.upper(), options=OPTIONS[::-1], kb=kb[::-1], fact_strength=2)
    assert turned.scores == pytest.approx(found.scores)


@needs_spacy
def test_a_fact_that_names_no_option_leaves_a_guess_and_says_so():
    found = ask(None, "Is a hen a bird?", options=["yes", "no"], model="as-rte", kb=["A hen is a bird."])
    assert found.scores == {"yes": 0.5, "no": 0.5} and "the answer is a guess" in found._repr_html_()


@needs_spacy
def test_an_option_that_no_fact_can_name_is_pointed_out():
    found = ask(None, "How many legs has a wug?", options=["six", "no"], model="as-rte", kb=["A wug has no legs."])
    assert [note for note in found.evidence["notes"] if "no fact can vote" in note and "'no'" in note]
    assert not [note for note in found.evidence["notes"] if "'six'" in note]


@needs_spacy
def test_with_no_story_and_an_empty_list_of_facts_the_answer_is_called_a_guess():
    assert "the answer is a guess" in ask(None, WHICH, options=OPTIONS, model="as-rte", kb=[]).evidence["notes"][-1]


def test_a_reader_without_votes_finds_the_facts_in_its_story():
    found = ask("Tom slept", WHICH, options=OPTIONS, kb=[("blicket", "CapableOf", "fly")], model="sliding-window")
    pasted, bare = (
        ask(story, WHICH, options=OPTIONS, model="sliding-window")
        for story in ("Tom slept. A blicket can fly.", "Tom slept")
    )
    assert found.scores == pasted.scores != bare.scores and found.evidence["story"] == pasted.evidence["story"]
    change = bare.scores[found.answer] - found.scores[found.answer]
    assert found.evidence["facts"][0]["removed"]["change"] == pytest.approx(change)


def test_only_a_choice_with_facts_needs_no_story(cli):
    Path("kb.txt").write_text("A blicket can fly.")
    asked = ["ask", "--question", WHICH, "--option", OPTIONS[0], "--option", OPTIONS[1], "--model", "window-distance"]
    assert cli(*asked, "--kb", "kb.txt").out.startswith("Answer: a blicket") and cli(*asked).refused("story is empty")
    with pytest.raises(InputError, match="the story is empty"):
        ask("", QUESTION, "otter,heron", model="fact-reader", kb="kb.txt")
