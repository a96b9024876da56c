"""A book gives the same questions however it is wrapped and marked, and they are like CBT's."""

from collections import Counter
from pathlib import Path

import pytest
from conftest import needs_spacy

from knreader.core.cache import cache_folder
from knreader.data import books
from knreader.data.books import read_books, sample_tags
from knreader.data.cbt import describe, flaw, pack_questions, read_cbt
from knreader.data.sources import SAMPLE, find
from knreader.data.text import sentences

GIVEN_CACHE = cache_folder()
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


def test_stand_ins_keep_captions_as_cbt_does_and_are_rebuilt_if_they_read_differently(no_tagger, monkeypatch, capsys):
    (book := Path("data/books/valid/book.txt")).parent.mkdir(parents=True)
    book.write_text(SAVED["a credit"].replace(" key", " [Illustration] key"))
    with monkeypatch.context() as unread:  # fill the cache under the key of a book that is taken as it is
        unread.setattr(books, "_as_read", lambda paths: [])
        books.load_questions("CN", "valid")
    words = books.load_questions("CN", "valid")[0].words
    assert "Illustration" in words and "Finch" not in words and capsys.readouterr().err.count("Preparing") == 2


def test_the_published_studys_books_are_taken_as_they_are(real_data):
    first = real_data("books/train/*.txt")
    assert books._as_read(sorted(first.parent.parent.glob("*/*.txt"))) == []


def recovered(theirs, ours):
    return (Counter(theirs) & Counter(ours)).total() / len(theirs)


def test_our_tokens_are_cbts(real_data):
    official = dict(read_books(real_data("cbt_valid.txt")))
    real_data("books/valid/*.txt")
    for [(title, ours)] in (read_books(path, notes=True) for path in find("books/valid/*.txt")):
        tokens = [[word for sentence in book for word in sentence] for book in (official[title], ours)]
        assert recovered(*tokens) > 0.99 and recovered(official[title], ours) > 0.9


@pytest.fixture
def tagged_once(monkeypatch):
    "Keep the books' tags in the user's own cache, since making them takes minutes."
    monkeypatch.setenv("KNREADER_CACHE", str(GIVEN_CACHE))


def blanks(questions):
    return [(one.question, one.options[one.answer]) for one in questions]


def rebuilt_share(official, task, typed_books):
    ours = [one for book, types in typed_books for one in books.build_questions("", book, types, task)]
    lengths = [describe(pack_questions(questions))["story tokens"] for questions in (ours, official)]
    assert lengths[0] == pytest.approx(lengths[1], rel=0.1)
    return recovered(blanks(official), blanks(ours))


@needs_spacy
def test_rebuilt_nouns_are_cbts(real_data, tagged_once):
    official = list(read_cbt(real_data("cbtest_CN_train_first4books.txt")))
    real_data("books/train/Andrew_Lang*.txt")
    four = [book for path in find("books/train/Andrew_Lang*.txt")[:4] for _, book in read_books(path, notes=True)]
    assert rebuilt_share(official, "CN", [(book, books.word_types(book)) for book in four]) > 0.8


@needs_spacy
def test_rebuilt_entities_are_cbts_and_more_so_with_rare_nouns(real_data, tagged_once):
    official = list(read_cbt(real_data("cbtest_NE_valid_2000ex.txt")))
    real_data("glove*.txt")
    typed = [(book, books.word_types(book)) for _, book in read_books(real_data("cbt_valid.txt"))]
    common = set(books.common_words())
    rare = [(book, books.with_rare_entities(book, types, common)) for book, types in typed]
    assert 0.8 < rebuilt_share(official, "NE", typed) < 0.9 < rebuilt_share(official, "NE", rare)


def test_official_questions_share_stories_and_lose_nothing(real_data):
    official = list(read_cbt(real_data("cbtest_CN_train_first4books.txt")))
    shared = [one for one, _ in books.share_contexts(official, reach=4)]
    assert blanks(shared) == blanks(official) and all(not flaw(one) and len(one.options) == 10 for one in shared)
    assert len({one.story for one in shared}) < 0.6 * len({one.story for one in official})
