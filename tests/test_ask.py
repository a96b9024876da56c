"""`ask`, from Python and from the command line, with the small readers."""

import json
import textwrap
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from conftest import needs_spacy, shell
from hypothesis import given
from hypothesis import strategies as st

from knreader.api import evaluate
from knreader.ask import ask
from knreader.cloze.readers import SHIPPED
from knreader.core.cache import load_arrays, save_arrays, to_array
from knreader.data.text import BRACKETS, tokenize, uncased
from knreader.knowledge.effects import spans_of, tidy

STORY = (
    'Mr. Brown had a farm. One night a fox came to the barn, where a hen slept on the straw. "I\'ll have you," '
    "said the fox. But the dog woke up, and the hen flew to a beam. Mr. Brown's dog chased the fox into the wood."
)
QUESTION, CANDIDATES = "Next day the ___ laid an egg.", "fox,hen,dog,barn"
FACTS = "hen,CapableOf,lay eggs\nfox,Desires,hen\ndog,CapableOf,bark\nbarn,UsedFor,keeping straw\n"
CHOICE = "Who chased the fox?", ["The hen", "The dog", "A cat"]


@pytest.fixture(autouse=True)
def files(isolated, no_default_model):
    Path("story.txt").write_text(STORY)
    Path("facts.csv").write_text(FACTS)


def asked(cli, *more, question=QUESTION, story="story.txt"):
    return cli("ask", story, "--question", question, *more)


def test_without_the_language_model_a_small_reader_answers_and_says_so(cli):
    done = asked(cli, "--candidates", CANDIDATES, "--json")
    found = json.loads(done.out)
    assert set(found) == {"answer", "scores", "evidence"} and found["evidence"]["model"] == "fact-reader"
    assert found["answer"] == max(found["scores"], key=found["scores"].get) and "a small reader answers" in done.err
    assert set(found["scores"]) == set(CANDIDATES.split(",")) and sum(found["scores"].values()) == pytest.approx(1)
    assert asked(cli, "--model", "knreader").refused("download conceptnet")


def test_conceptnet_is_used_when_it_is_there():
    Path("data/conceptnet_en.tsv").write_text(FACTS)
    usual, own = (ask(STORY, QUESTION, CANDIDATES, kb=kb).evidence for kb in (None, "facts.csv"))
    assert usual["model"] == own["model"] == "fact-reader" and len(usual["facts"]) == len(own["facts"]) == 4
    assert own["strength"] > 3 * usual["strength"]
    assert ask(STORY, QUESTION, CANDIDATES, model="knreader") == ask(
        STORY, QUESTION, CANDIDATES, model="knreader", kb="facts.csv"
    )


def test_a_cold_start_compiles_nothing_and_loads_no_tagger(monkeypatch, tmp_path):
    monkeypatch.setenv("KNREADER_CACHE", str(tmp_path / "cold"))
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = shell(
        "knreader", "ask", "-", "--question", QUESTION, "--kb", "facts.csv", "--model", "fact-reader", input=STORY
    )
    imported = {line.rpartition("|")[2].strip() for line in done.err.splitlines()}
    assert done.out.startswith("Answer: ") and "torch" in imported and not {"spacy", "matplotlib"} & imported
    assert not (tmp_path / "cold" / "kernels").exists()


@pytest.mark.parametrize("model", [*SHIPPED, "fact-reader"])
def test_ask_agrees_with_evaluate(cli, model):
    kb = [] if model == "as-reader" else ["--kb", "facts.csv"]
    for question in ["the XXXXX laid an egg .", "the XXXXX barked .", "they went into the XXXXX ."]:
        Path("one.txt").write_text(f"1 {' '.join(tokenize(STORY))}\n2 {question}\then\t\tbarn|dog|fox|hen\n")
        [predicted] = json.loads(cli("evaluate", "one.txt", "--model", model, *kb, "--json").out)["predictions"]
        assert ask(STORY, question, CANDIDATES, model=model, kb=kb[1] if kb else None).answer == predicted


@pytest.mark.parametrize("model", ["knreader", "fact-reader"])
def test_removing_a_fact_equals_leaving_it_out_of_the_table(model):
    found = ask(STORY, QUESTION, CANDIDATES, model=model, kb="facts.csv")
    assert len(found.evidence["facts"]) == 4 and any(
        abs(f["removed"]["change"]) > 1e-4 for f in found.evidence["facts"]
    )
    trials = [(fact["removed"], f"{fact['subject']},") for fact in found.evidence["facts"]]
    for trial, start in [*trials, (found.evidence["no_facts"], "")]:
        kept = [line for line in FACTS.splitlines() if not line.startswith(start)]
        Path("fewer.csv").write_text("\n".join([*kept, "owl,AtLocation,oak"]))
        again = ask(STORY, QUESTION, CANDIDATES, model=model, kb="fewer.csv")
        assert trial["answer"] == again.answer
        assert trial["change"] == pytest.approx(again.scores[found.answer] - found.scores[found.answer], abs=1e-5)


SAVED_AS = {
    "curly": STORY.replace('"I', "“I").replace(',"', ",”").replace("'", "’"),
    "windows": "\ufeff" + "\r\n".join(textwrap.wrap(STORY, 30)) + "\r\n",
    "upper": STORY.upper(),
    "lower": STORY.lower(),
    "gutenberg": f"A licence for a fox.\n*** START OF THE PROJECT GUTENBERG EBOOK HENS ***\n{STORY}\n"
    "*** END OF THE PROJECT GUTENBERG EBOOK HENS ***\nMore on the fox.",
}


@pytest.mark.parametrize("kind", ["given", "proposed", pytest.param("choice", marks=needs_spacy)])
def test_the_way_a_story_is_saved_changes_nothing(kind):
    def scores(text, case=str):
        Path("saved.txt").write_bytes(text.encode())
        if kind == "choice":
            found = ask(Path("saved.txt"), case(CHOICE[0]), options=list(map(case, CHOICE[1])))
        else:
            found = ask(
                Path("saved.txt"), case(QUESTION), case(CANDIDATES) if kind == "given" else None, kb="facts.csv"
            )
        return {name.lower(): score for name, score in found.scores.items()}

    clean = scores(STORY)
    for name, text in SAVED_AS.items():
        assert scores(text, getattr(str, name, str)) == clean, name


def test_blanks_order_and_the_form_of_a_table_change_nothing():
    clean = ask(STORY, QUESTION, CANDIDATES, kb="facts.csv").scores
    rows = [line.replace(",", "\t/r/", 1).replace(",", "\t") for line in FACTS.splitlines()]
    Path("facts.tsv").write_text("My facts\n\nSubject\tRelation\tObject\n" + "\n\t\t\n".join(rows))
    for blank in ["XXXXX", "[MASK]", "_____"]:
        assert ask(STORY, QUESTION.replace("___", blank), CANDIDATES.split(",")[::-1], kb="facts.tsv").scores == clean


def test_a_large_table_is_indexed_once_and_again_when_it_changes(capsys):
    filler = "".join(f"thing{n},AtLocation,place{n}\n" for n in range(8000))
    Path("large.csv").write_text(filler + FACTS)
    for said in [True, False]:
        assert ask(STORY, QUESTION, CANDIDATES, kb="large.csv") == ask(STORY, QUESTION, CANDIDATES, kb="facts.csv")
        assert ("Indexing" in capsys.readouterr().err) == said
    Path("large.csv").write_text(filler + FACTS.replace("bark", "howl"))
    assert "howl" in str(ask(STORY, QUESTION, CANDIDATES, kb="large.csv"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--question", "Who laid an egg?"], ["options or a blank"]),
        (["--question", "Who laid an egg?", "--model", "fact-reader"], ["no blank"]),
        (["--question", "The ___ saw the ___."], ["2 blanks"]),
        (["--question", " "], ["question is empty"]),
        (["--candidates", "fox,owl"], ["'owl'", "story"]),
        (["--candidates", "fox,red hen"], ["'red hen'", "not in the story"]),
        (["--candidates", "fox,hen,Fox"], ["twice"]),
        (["--candidates", "fox"], ["at least two"]),
        (["--candidates", "fox,Fox", "--model", "lm:nowhere/"], ["twice"]),  # before any model is loaded
        (["--candidates", "fox,hen", "--option", "a", "--option", "b"], ["not both"]),
        (["--option", "a"], ["from 2 to 26"]),
        (["--option", "a", "--option", ""], ["option 2 is empty"]),
        (["--option", "a", "--option", "b", "--model", "knreader"], ["multiple choice"]),
        (["--model", "as-reader", "--kb", "facts.csv"], ["no memory"]),
        (["--model", "as-rte"], ["cloze"]),
        (["--model", f"fact-reader:{SHIPPED['as-reader']}"], ["of as-reader, not of fact-reader"]),
        (["--kb", "nowhere.csv"], ["nowhere.csv"]),
        (["--html", "story.txt"], ["one of the inputs"]),
    ],
)
def test_mistakes_are_named(cli, arguments, words):
    assert asked(cli, *arguments).refused(*words)
    assert Path("story.txt").read_text() == STORY


def test_bad_files_are_named(cli):
    stories = {b"\n": "empty", "Renée".encode("latin-1"): "UTF-8", STORY.encode("utf-16"): "UTF-8"}
    for content, cause in (stories | {b"hen " * 100_001: "limit of 100,000 words"}).items():
        Path("bad.txt").write_bytes(content)
        assert asked(cli, story="bad.txt").refused(cause)
    Path("cut").write_bytes(SHIPPED["as-reader"].read_bytes()[:-9])
    save_arrays(Path("new"), load_arrays(SHIPPED["as-reader"]) | {"checkpoint": to_array({"version": 2})})
    assert asked(cli, "--model", "cut").refused("damaged") and asked(cli, "--model", "new").refused("newer")


@pytest.mark.parametrize("name", ["matchers", "meanings", "fact-reader"])
def test_a_file_of_weights_that_is_no_whole_reader_is_named(cli, name):
    path = SHIPPED["as-reader"].with_stem(name)
    assert asked(cli, "--model", str(path)).refused(path.name, "not a checkpoint of")


def test_strange_words_and_relations_get_a_warning(cli):
    assert "unknown" not in asked(cli, "--kb", "facts.csv").err
    Path("odd.csv").write_text("hen,Outwits,fox\n")
    assert "unknown to the reader: Outwits" in asked(cli, "--kb", "odd.csv", "--model", "knreader").err
    Path("german.txt").write_text("Gestern schlich ein hungriger Fuchs durch unseren Hühnerstall.")
    assert "words are unknown" in asked(cli, story="german.txt").err


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("choice", [False, pytest.param(True, marks=needs_spacy)])
def test_markup_stays_text_in_the_page(cli, choice):
    markup = '<script>alert("x")</script> $x$ \\(y\\) | =1+1 <img src=x>'
    Path("story.txt").write_text(f"{STORY} {markup}\x1b")
    Path("facts.tsv").write_text(f"hen\tCapableOf\t{markup}\nfox\tDesires\then\n")
    more = ["--option", markup, "--option", "hen"] if choice else ["--candidates", CANDIDATES, "--kb", "facts.tsv"]
    done = asked(cli, *more, "--html", "page.html", question=f"{QUESTION} {markup}")
    page = Page(Path("page.html").read_text(encoding="utf-8"))
    assert done.status == 0 and "title" in page.attributes and "".join(page.texts).count(markup) >= 3
    assert not {"script", "img", "link"} & page.tags and not {"src", "href"} & page.attributes
    assert all(text in ("$", "\\") or not {"$", "\\", "\x1b"} & set(text) for text in page.texts)


@needs_spacy
def test_a_choice_shows_its_sentence_and_ignores_the_order_of_options():
    found, turned = (ask(STORY, CHOICE[0], options=options) for options in (CHOICE[1], CHOICE[1][::-1]))
    assert found.answer == "The dog" and found.scores == turned.scores and "chased" in found.evidence["sentence"]
    assert [one["statement"].rstrip(".") for one in found.evidence["statements"]][:2] == [
        "The hen chased the fox",
        "The dog chased the fox",
    ]
    assert np.isclose(sum(one["weight"] for one in found.evidence["attention"]), 1)


def test_the_baselines_answer_too():
    assert ask(STORY, QUESTION, CANDIDATES, model="frequency").scores == pytest.approx(
        {"fox": 3 / 8, "hen": 2 / 8, "dog": 2 / 8, "barn": 1 / 8}
    )
    assert (
        ask(STORY, "Where did a hen sleep?", options=["the straw", "a pond"], model="window-distance").answer
        == "the straw"
    )


@given(st.lists(st.sampled_from([*"\"'“’_-.,([)?$&\n ", *"a I n't Mr. cannot -LRB- İ ß ﬁ ² é 猫 3,5".split()])))
def test_every_token_is_found_in_the_text(pieces):
    text = tidy("".join(["x ", *pieces]), "the story")
    tokens = tokenize(uncased(text))
    for token, (start, end) in zip(tokens, spans_of(tokens, text), strict=True):
        letters = "" if token in BRACKETS.values() else "".join(filter(str.isalnum, token))
        assert "".join(filter(str.isalnum, uncased(text)[start:end])) == letters


@pytest.mark.parametrize("blank", ["XXXXX", "[MASK]"])
def test_a_blank_in_the_story_is_never_the_answer(blank):
    question = f"Next day the {blank} laid an egg."
    found = ask(f"A fox came to the barn, where a hen slept. {question}", question, model="as-reader")
    assert (
        "hen" in found.scores and blank.strip("[]") not in found.scores and "a blank too" in found.evidence["notes"][0]
    )


def test_the_name_of_a_file_is_not_taken_for_a_story(tmp_path):
    (path := tmp_path / "my story.txt").write_text("A fox saw a hen.")
    with pytest.raises(ValueError, match="pass Path"):
        ask(str(path), "The ___ hid.")


@pytest.mark.parametrize("again", ["hen- a", "-hen, a", "hen/ a", "hen+ a", "~hen~ a", ".hen a", "'hen' a"])
def test_a_mark_beside_a_word_never_overwrites_its_score(again):
    found = ask(f"A hen met a fox. The hen ate. The hen slept. A boy saw the {again} fat one.", "Then the ___ hid.")
    assert sum(found.scores.values()) == pytest.approx(1) and found.answer == max(found.scores, key=found.scores.get)
    if "-" in again:  # which is a dash, so the word is the hen's fourth mention
        story = found.evidence["story"]
        assert [story[one["start"] : one["end"]] for one in found.evidence["attention"]].count("hen") == 4
        assert [word for word in found.scores if "hen" in word] == ["hen"]


@needs_spacy
@pytest.mark.parametrize("labels", [("A) ", "B) "), ("1. ", "2. ")])
def test_labels_on_the_options_change_no_score(labels):
    story, options = "Mia had a kite. Tom had a ball.", ["Mia", "Tom"]
    typed = [label + option for label, option in zip(labels, options, strict=True)]
    bare, found = (ask(story, "Who had a kite?", options=own, kb=["Mia is a girl."]) for own in (options, typed))
    assert found.scores == dict(zip(typed, bare.scores.values(), strict=True)) and found.answer == typed[0]
    assert typed[0] in str(found) and typed[0] in found._repr_html_()
    rows = [{"story": story, "question": "Who had a kite?", "options": own} for own in (options, typed)]
    first, second = (list(row["scores"].values()) for row in evaluate(rows, "as-rte")["rows"])
    assert first == pytest.approx(second)


@pytest.mark.parametrize("choice", [False, pytest.param(True, marks=needs_spacy)])
def test_an_empty_list_of_facts_gets_the_same_reader_with_none(choice):
    put = {"question": "Who laid an egg?", "options": ["hen", "fox"]} if choice else {"question": QUESTION}
    put |= {} if choice else {"candidates": CANDIDATES}
    told, untold = (ask(STORY, **put, kb=kb) for kb in (["A hen lays eggs."], []))
    assert untold.evidence["model"] == told.evidence["model"] and untold.evidence["facts"] == []
    assert untold.scores[told.answer] == pytest.approx(told.scores[told.answer] + told.evidence["no_facts"]["change"])
