"""The commands, their JSON, and their answers to bad input."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from conftest import shell

from knreader.data.books import has_spacy_model
from knreader.data.cbt import read_cbt
from knreader.data.sources import SAMPLE

BOOK = SAMPLE / "valid" / "The_Key_in_the_Well.txt"
STORY = "A fox came to the barn. The hen hid.\n"
TABLE = "hen\tIsA\tbird\nhen\tAtLocation\tbarn\nhen\tCapableOf\tlay eggs\nfox\tDesires\then\n"
ASKED = ("--question", "The XXXXX laid an egg.", "--candidates", "fox,hen")


@pytest.fixture(autouse=True)
def files(isolated):
    Path("story.txt").write_text(STORY)
    Path("kb.tsv").write_text(TABLE)
    Path("asked.csv").write_text("story,question,options\nA fox met a hen.,The ___ hid.,fox|hen\n")
    Path("empty.txt").write_text("\n")
    Path("words.txt").write_text("hen\nfox\n")
    Path("latin.txt").write_bytes("A café.".encode("latin-1"))


def objects(outcome):
    return [(fact["object"], fact["weight"], fact["candidate"]) for fact in json.loads(outcome.out)["facts"]]


HEAVY = {"torch", "pandas", "matplotlib", "scipy", "spacy", "transformers", "distributed", "pooch", "jinja2", "IPython"}


@pytest.mark.parametrize(
    ("arguments", "needed"),
    [(["--help"], set()), (["ask", "story.txt", *ASKED, "--kb", "kb.tsv"], {"scipy"})],
)
def test_a_command_imports_only_the_libraries_that_it_needs(arguments, needed):
    program = "import sys, knreader.cli as cli; assert cli.main(sys.argv[1:]) == 0; print(*sys.modules)"
    done = shell(sys.executable, "-c", program, *arguments)
    assert done.status == 0, done.err
    assert HEAVY.intersection(done.out.splitlines()[-1].split()) <= needed


def test_facts_come_by_candidate_and_weight(cli):
    found = objects(cli("facts", "story.txt", *ASKED, "--kb", "kb.tsv", "--json"))
    assert found == [("hen", 8, "fox"), ("lay eggs", 7, "hen"), ("barn", 6, "hen"), ("bird", 4, "hen")]
    assert objects(cli("facts", "story.txt", *ASKED, "--kb", "kb.tsv", "--json", "--source", "selected")) == found[:3]
    assert objects(cli("facts", "story.txt", *ASKED, "--kb", "kb.tsv", "--json", "--facts", 2)) == found[:2]
    assert objects(shell("knreader", "facts", "-", *ASKED, "--kb", "kb.tsv", "--json", input=STORY)) == found


@pytest.mark.parametrize(
    "table",
    [
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "My facts\n\nSubject;Relation;Object\n" + TABLE.replace("\t", ";").replace("\n", "\n;;\n"),
        '"' + TABLE.upper().strip().replace("\t", '","').replace("\n", '"\n"') + '"',
        TABLE.replace("\tIsA", "\t/r/IsA").replace("lay eggs", "/c/en/lay_eggs"),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_facts(cli, table):
    Path("saved.csv").write_bytes(table.encode())
    clean, saved = (cli("facts", "story.txt", *ASKED, "--kb", kb, "--json") for kb in ("kb.tsv", "saved.csv"))
    assert saved.out == clean.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["facts", "none.txt", *ASKED], ["none.txt", "No such file"]),
        (["facts", "empty.txt", *ASKED], ["empty.txt", "empty"]),
        (["facts", "latin.txt", *ASKED], ["latin.txt", "UTF-8"]),
        (["facts", "story.txt", *ASKED, "--kb", "words.txt"], ["words.txt", "subject, relation and object"]),
        (["facts", "story.txt", *ASKED, "--facts", -1], ["facts must be"]),
        (["facts", "story.txt"], ["--question"]),
        (["train", "--rat", 1], ["--rat", "--rate"]),
        (["train", "--hidden", 0], ["hidden must be"]),
        (["train", "--task", "verbs"], ["--task", "verbs"]),
        (["evaluate", "story.txt", "--model", "frequency"], ["story.txt, line 1"]),
        (["evaluate", "asked.csv", "--model", "kb.tsv"], ["kb.tsv", "damaged"]),
        (["build", "story.txt", "-o", "story.txt"], ["one of the inputs"]),
        (["build", "story.txt", "-o", "."], ["not the name of a file"]),
        (["pack", "-o", "new/"], ["not the name of a file"]),
        (["evaluate", "asked.csv", "--model", "~nobody/" + "m" * 300], ["no such model"]),
        (["data", "download", "imagenet"], ["imagenet"]),
        (["sweep", "kb.tsv"], ["kb.tsv", "line 1"]),
        (["report"], ["results", "no such folder"]),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, words):
    assert cli(*arguments).refused(*words)
    assert Path("story.txt").read_text() == STORY


def test_a_relation_keeps_its_users_spelling(cli):
    Path("own.csv").write_text("hen,lives in,barn\nhen,LivesIn,barn\nfox,LivesIn,den\n")
    found = json.loads(cli("facts", "story.txt", *ASKED, "--kb", "own.csv", "--json").out)["facts"]
    assert [(fact["relation"], fact["object"]) for fact in found] == [("lives in", "den"), ("lives in", "barn")]


def test_an_empty_memory_is_pointed_out(cli):
    assert "no question gets a fact" in cli("train", "--facts", 9, "--budget", 32).err


def test_evaluate_repeats_what_training_scored(cli):
    trained = cli("train", "--facts", 20, "--json")
    record = json.loads(trained.out)
    assert "embedded sample" in trained.err and list(record["scores"]) == ["valid"]
    assert cli("build", BOOK, "--type", "cn", "-o", "valid.txt").status == 0
    found = json.loads(cli("evaluate", "valid.txt", "--model", Path("runs", record["name"]), "--json").out)
    answers = [question.options[question.answer] for question in read_cbt(Path("valid.txt"))]
    right = sum(ours == theirs for ours, theirs in zip(found["predictions"], answers, strict=True))
    assert right / found["questions"] == found["accuracy"] == record["scores"]["valid"]["accuracy"] > 0


@pytest.mark.skipif(not has_spacy_model(), reason="needs spaCy's English model")
def test_build_depends_on_the_seed_and_not_on_how_the_book_was_saved(cli):
    shutil.copy(BOOK, "book.txt")
    header = "\ufeffA licence.\n*** START OF THE PROJECT GUTENBERG EBOOK KEY ***\n"
    Path("saved.txt").write_bytes((header + BOOK.read_text().replace(" the ", " the\n")).replace("\n", "\r\n").encode())
    for name, book, seed in [("a", "book.txt", 0), ("b", "saved.txt", 0), ("c", "book.txt", 1)]:
        assert cli("build", book, "-o", name, "--seed", seed).status == 0
    assert Path("a").read_text() == Path("b").read_text() != Path("c").read_text()
    assert cli("build", "story.txt", "-o", "a").refused("story.txt", "21 sentences")
    assert Path("a").read_text() == Path("b").read_text()


def test_frequency_counts_the_official_stories(cli, real_data):
    path, expected = real_data("cbtest_NE_valid_2000ex.txt"), []
    for question in read_cbt(path):
        mentioned = [word for word in question.story.split() if word in question.options]
        expected.append(max(mentioned, key=mentioned.count))
    found = json.loads(cli("evaluate", path, "--model", "frequency", "--json").out)
    assert found["questions"] == 2000 and found["predictions"] == expected


def test_bench_says_when_its_stories_are_synthetic(cli):
    outcome = cli("bench", "--quick", "--json")
    found = json.loads(outcome.out)
    assert found["data"] == "synthetic" and "synthetic" in outcome.err
    for part in (found["bigru"], found["training"]):
        assert part["ratio"] == pytest.approx(part["baseline_s"] / part["ours_s"])
