"""What a user typed is shown as they typed it, by every reader."""

from pathlib import Path

import pytest
from conftest import needs_spacy

from knreader.api import ask

PARAGRAPHS = ['A fox met Mr. Hill. "Hello," he said.', "The hen sat in the barn.", "The fox ran to the wood."]
FACT = "Hens lay eggs for Mrs. McKay. She sells them in New York."
BLANK = {"question": "The ___ laid an egg.", "candidates": "fox\nhen"}
CHOICE = {"question": "Who laid an egg?", "options": ["the fox", "the hen"]}
SMALL = [("as-reader", BLANK), ("fact-reader", BLANK), ("sliding-window", CHOICE)]


@pytest.mark.parametrize(("model", "asked"), [*SMALL, pytest.param("as-rte", CHOICE, marks=needs_spacy)])
@pytest.mark.parametrize("gap", ["\n", "\r\n\r\n"])
def test_paragraphs_are_kept_and_change_no_score_and_no_shading(model, asked, gap):
    def shaded(evidence):
        return [evidence["story"][one["start"] : one["end"]] for one in evidence["attention"]]

    kb = None if model == "as-reader" else [FACT]
    flat, parted = (ask(between.join(PARAGRAPHS), **asked, model=model, kb=kb) for between in (" ", gap))
    assert parted.evidence["story"].startswith("\n\n".join(PARAGRAPHS)) and parted.html().count("<br><br>") == 2
    assert parted.scores == flat.scores and shaded(parted.evidence) == shaded(flat.evidence)


def test_a_fact_keeps_its_capitals():
    Path("facts.txt").write_text(f"# My facts\n{FACT}\n")
    for kb in [[FACT], "facts.txt"]:
        assert FACT in str(ask(" ".join(PARAGRAPHS), **BLANK, model="fact-reader", kb=kb))
