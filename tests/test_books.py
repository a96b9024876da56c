"""A book gives the same questions however it is wrapped and marked, and they are like CBT's."""

from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from conftest import needs_spacy

from knreader.core.files import read_lines
from knreader.data import books
from knreader.data.books import read_books, sample_tags
from knreader.data.cbt import describe, flaw, pack_questions, read_cbt
from knreader.data.sources import SAMPLE
from knreader.data.text import sentences

STORY = (SAMPLE / "valid" / "The_Key_in_the_Well.txt").read_text(encoding="utf-8") + "\nThe well-oiled lock fit.\n"
OTHER = (SAMPLE / "test" / "The_Bear_and_the_Bell.txt").read_text(encoding="utf-8")
HEADER = "The Project Gutenberg eBook of Keys\n\nAnyone may copy this.\n\n"
START, END = (f"\n*** {mark} OF THIS PROJECT GUTENBERG EBOOK KEYS ***\n\n" for mark in ("START", "END"))
SMALL_PRINT = "Read this first.\n\n*END THE SMALL PRINT! FOR PUBLIC DOMAIN EBOOKS*Ver.02/11/02*END*\n\n"
SAVED = {
    "a credit": f"{HEADER}{START}Produced by Ann Wren, Tom Finch and the\nProofreading Team.\n\n{STORY}{END}Terms.",
    "a credit with no empty line": f"{START}This etext was prepared by Ann Wren.\n{' '.join(STORY.split())}",
    "an older header": f"{HEADER}{SMALL_PRINT}{STORY}\nEnd of Project Gutenberg's Keys, by Ann Wren\n",
    "both headers": f"{HEADER}{SMALL_PRINT}{HEADER}{START}{STORY}",
    "small print at the end": f"{HEADER}{START}{STORY}{END}{SMALL_PRINT}",
    "pictures": STORY.replace(".\n", ".\n\n[Illustration: She looked\ndown [again].]\n\n"),
    "footnotes and pages": STORY.replace(" key", "[Pg 7] key[2] [Footnote: Iron.]").replace(" well ", " <i>well</i> "),
    "unseen marks": STORY.replace("key", "k\u00ade\u200by").replace("fi", "\ufb01").replace("-", "\u2011") + "\x1a",
    "wrapped within words": STORY.replace("well-oiled", "well-\noiled").replace("key", "k\u00ad\ney"),
}


@pytest.fixture
def no_tagger(monkeypatch):
    monkeypatch.setattr(books, "spacy_tags", sample_tags)


@pytest.fixture
def cli(cli, no_tagger):
    return cli


def built(cli, text):
    Path("book.txt").write_bytes(text.replace("\n", "\r\n").encode())
    assert cli("build", "book.txt", "-o", "questions.txt").status == 0
    return Path("questions.txt").read_text(encoding="utf-8")


@pytest.mark.parametrize("kind", SAVED)
def test_only_the_story_is_read(cli, kind):
    assert SAVED[kind] != STORY and built(cli, SAVED[kind]) == built(cli, STORY)
    Path("book.txt").write_text(SAVED[kind], encoding="utf-8")
    assert read_books(Path("book.txt")) == [("book", sentences(STORY))]


@pytest.mark.parametrize("between", [f"{END}Terms.\n{HEADER}{START}", f"\n{HEADER}{START}", f"{END}{SMALL_PRINT}"])
def test_books_in_one_file_give_the_questions_of_each(cli, between):
    assert built(cli, f"{HEADER}{START}{STORY}{between}{OTHER}{END}") == built(cli, STORY) + built(cli, OTHER)


def test_much_text_outside_the_marks_is_pointed_out(cli):
    Path("book.txt").write_text(f"{START}{STORY}{END}" + "The hen sat on the wall. " * 2000)
    assert "outside Project Gutenberg's marks" in cli("build", "book.txt", "-o", "questions.txt").err


def test_stand_ins_keep_captions_as_cbt_does(no_tagger):
    (book := Path("data/books/valid/book.txt")).parent.mkdir(parents=True)
    book.write_text(SAVED["a credit"].replace(" key", " [Illustration] key"))
    words = books.load_questions("CN", "valid")[0].words
    assert "Illustration" in words and "Finch" not in words


def recovered(theirs, ours):
    return (Counter(theirs) & Counter(ours)).total() / len(theirs)


def test_our_tokens_are_cbts(real_data):
    official = dict(read_books(real_data("cbt_valid.txt")))
    [(title, ours)] = read_books(real_data("books/valid/*.txt"), notes=True)
    tokens = [[word for sentence in book for word in sentence] for book in (official[title], ours)]
    assert recovered(*tokens) > 0.99 and recovered(official[title], ours) > 0.9


def blanks(questions):
    return [(one.question, one.options[one.answer]) for one in questions]


def rebuilt_share(official, task, some_books, size, common=()):
    "Of the official blanks in the first sentences of some books, the share that we make too."
    ours, ends = [], set()
    for _, book in some_books:
        untagged = [[""] * len(sentence) for sentence in book[size:]]  # tagging is slow, and names need the whole book
        types = books.word_types(book, books.spacy_tags(book[:size]) + untagged, common)
        ours += books.build_questions("", book[:size], types[:size], task)
        ends |= {"\n".join(map(" ".join, book[end - 2 : end])) for end in range(20, len(book[:size]))}
    theirs = [one for one in official if one.story.endswith(tuple(ends))]
    lengths = [describe(pack_questions(questions))["story tokens"] for questions in (ours, theirs)]
    assert len(theirs) > 100 and lengths[0] == pytest.approx(lengths[1], rel=0.1)
    return recovered(set(blanks(theirs)), blanks(ours))  # CBT has two editions of its first book


@needs_spacy
def test_rebuilt_nouns_are_cbts(real_data):
    official = islice(read_cbt(real_data("cbtest_CN_train_first4books.txt")), 1000)
    first = read_books(real_data("books/train/Andrew_Lang*.txt"), notes=True)
    assert rebuilt_share(official, "CN", first, size=600) > 0.8


@needs_spacy
def test_rebuilt_entities_are_cbts_and_more_so_with_rare_nouns(real_data):
    official, valid = list(read_cbt(real_data("cbtest_NE_valid_2000ex.txt"))), read_books(real_data("cbt_valid.txt"))
    common = {line.split()[0] for _, line in islice(read_lines(real_data("glove*.txt")), books.COMMON_WORDS)}
    usual, rare = (rebuilt_share(official, "NE", valid, 400, words) for words in ((), common))
    assert 0.8 < usual < rare and rare > 0.9


def test_official_questions_share_stories_and_lose_nothing(real_data):
    official = list(islice(read_cbt(real_data("cbtest_CN_train_first4books.txt")), 2000))
    shared = [one for one, _ in books.share_contexts(official, reach=4)]
    assert blanks(shared) == blanks(official) and all(not flaw(one) and len(one.options) == 10 for one in shared)
    assert len({one.story for one in shared}) < 0.6 * len({one.story for one in official})
