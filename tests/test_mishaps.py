"""Odd files, odd machines and killed runs: each gives the right result, or one clear line."""

import errno
import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from conftest import ROOT

from knreader.ask import ask
from knreader.cloze.dataset import configure
from knreader.core.cache import cached, to_array
from knreader.core.files import InputError
from knreader.data.text import read_vectors
from knreader.experiments.facts import facts_experiment
from knreader.kernels.bigru import kernel_library
from knreader.study.compare import deal_books
from knreader.study.experiment import accuracy_table, in_words, seed_table
from knreader.study.report import ExperimentRunner
from knreader.study.runs import Workspace

STORY, QUESTION = "A fox met a hen.", "The ___ hid."
SHORT = "s.0\t\tTom has a cat.\tName the pet\tcat\tdog\then\tfox\n"
CBT = "1 A fox met a hen and an owl .\n2 The XXXXX hid .\then\t\tfox|hen|owl\n\n"
HUB = {"sentences": ["A fox met a hen ."], "question": "The XXXXX hid .", "answer": "hen", "options": ["fox", "hen"]}


def evaluated(cli, name, text, model):
    Path(name).write_text(text)
    return cli("evaluate", name, "--model", model, "--json")


@pytest.mark.parametrize("above", ["", "Pets\n", "Id\tNotes\tThe story\tQ1\tA\tB\tC\tD\n"])
def test_a_short_story_is_not_taken_for_a_header(cli, above):
    Path("pets.ans").write_text("A\n")
    found = json.loads(evaluated(cli, "pets.tsv", above + SHORT, "sliding-window").out)
    assert (found["questions"], found["predictions"]) == (1, ["A"])
    assert evaluated(cli, "pets.tsv", above + SHORT.replace("\tfox", ""), "sliding-window").refused("not 7 cells")


def test_an_option_that_stands_twice_keeps_both_shares(cli):
    Path("pets.ans").write_text("A\n")
    [row] = json.loads(evaluated(cli, "pets.tsv", SHORT.replace("fox", "cat"), "sliding-window").out)["rows"]
    assert sum(row["scores"].values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [("cbt.tsv", CBT, 1), ("cbt.txt", CBT + CBT.removesuffix("|owl\n\n"), 2), ("cbt.jsonl", json.dumps(HUB), 1)],
)
def test_cloze_questions_are_read_whatever_their_name_or_last_line(cli, name, text, count):
    assert json.loads(evaluated(cli, name, text, "as-reader").out)["questions"] == count


def test_a_long_file_that_stops_among_the_candidates_was_cut_off(cli):
    assert evaluated(cli, "cbt.txt", (CBT * 11).removesuffix("|owl\n\n"), "frequency").refused("line 32", "cut off")
    assert json.loads(evaluated(cli, "cbt.txt", (CBT * 11).strip(), "frequency").out)["questions"] == 11


@pytest.mark.parametrize("order", [1, -1])
def test_a_vectors_token_may_hold_spaces(order):
    Path("glove.txt").write_text("\n".join(["hen 1 2", "7 3 4", "at home 5 6", ". . . 7 8"][::order]))
    vectors = read_vectors(Path("glove.txt"))
    found = dict(zip(vectors.words, vectors.matrix.tolist(), strict=True))
    assert found == {"hen": [1, 2], "7": [3, 4], "at home": [5, 6], ". . .": [7, 8]}


def test_an_experiment_hides_old_test_scores_unless_they_are_asked_for(monkeypatch):
    monkeypatch.delenv("IN_TEST", raising=False)
    experiment, shown = facts_experiment(20), {}
    for test in (True, False):
        results = ExperimentRunner(preset="smoke", test=test).run(experiment)
        tables = accuracy_table(experiment, results), seed_table([experiment], results, "seeds")
        shown[test] = f"{tables} {in_words(experiment, results)}".lower().replace("paper test", "")
    assert "test" in shown[True] and "test" not in shown[False]


def test_a_read_only_cache_is_used(monkeypatch, capsys, compiled):
    cached("demo", "kept", lambda: {"value": to_array(1)})

    def refuse(*arguments, **options):  # permissions wouldn't stop the root user
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    for name in ("mkdir", "touch"):
        monkeypatch.setattr(Path, name, refuse)
    assert cached("demo", "kept", dict)["value"].tobytes() == b"1" and capsys.readouterr().err == ""
    assert not compiled or kernel_library().is_file()
    assert cached("demo", "new", lambda: {"value": to_array(2)})["value"].tobytes() == b"2"
    assert "can't be written" in capsys.readouterr().err


@pytest.mark.parametrize(
    "call",
    [
        lambda: ask(Path("stories/mine.txt"), QUESTION),
        lambda: ask(STORY, QUESTION, kb="mine.csv"),
        lambda: ask(STORY, QUESTION, model="runs/mine"),
        lambda: deal_books(Path("mine")),
        lambda: Workspace(Path()).name(configure("smoke", kb="mine.csv")),
        lambda: Workspace(Path()).name(configure("smoke", questions="mine.csv")),
    ],
)
def test_a_missing_path_names_the_folder_that_was_searched(call):
    with pytest.raises(InputError) as caught:
        call()
    assert "mine" in str(caught.value) and f"looked in {Path.cwd()}" in str(caught.value)


@pytest.mark.parametrize(
    "wrong",
    [
        *({"story": value} for value in (7, STORY.encode(), [STORY])),
        *({"question": value} for value in (None, [QUESTION])),
        *({"candidates": value} for value in (7, ["fox", None], [["fox", "hen"]], b"fox,hen")),
        *({"options": value} for value in (7, ["fox", None], ["fox", float("nan")])),
        {"model": 7},
        {"kb": 7},
    ],
    ids=repr,
)
def test_an_argument_of_the_wrong_type_is_named(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} (must be|is) "):
        ask(**{"story": STORY, "question": QUESTION} | wrong)


class Broken(io.StringIO):
    def write(self, text):
        raise OSError(self.number, os.strerror(self.number))


@pytest.mark.parametrize(
    ("number", "command"),
    [(errno.ENOSPC, "data status"), (errno.ENOSPC, "--help"), (errno.EPIPE, "data status"), (None, "data status")],
)
def test_a_full_or_closed_standard_output_gets_one_line(cli, monkeypatch, number, command):
    monkeypatch.setattr(Broken, "number", number, raising=False)
    with monkeypatch.context() as patched:
        patched.setattr(sys, "stdout", Broken() if number else None)
        assert cli(*command.split()).refused("standard output can't be written")


@pytest.mark.parametrize("key", ["scores", "valid", "kinds", "kind", "train", "full", "hidden", "data", "test", None])
def test_a_damaged_record_is_named(cli, key):
    Path("results").mkdir()
    record = Path(shutil.copy(ROOT / "results" / "cpu-cn-as-reader-seed4-686c31a61e.json", "results"))
    text = record.read_text()
    record.write_text(text.replace(f'"{key}":', f'"{key}e":') if key else json.dumps(json.loads(text) | {"scores": {}}))
    listed = cli("runs", "--published")
    assert listed.status == 0 and (key == "train" or record.name in listed.err)  # a list can do without that one
    assert cli("report").refused(record.name, key or "no scores")


def test_the_drafts_of_a_killed_run_are_cleared_later(cli):
    config = configure("smoke", model="as-reader", data="sample", budget=32)
    drafts = [Path("runs", Workspace(Path()).name(config), ".0123abcd.resume.safetensors")]
    drafts += [Path("cache/demo/.0123abcd.other.safetensors"), Path(".0123abcd.page.html")]
    for path in [*drafts, Path(".0123abcd.not-ours.txt")]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("Half of")
    Workspace(Path()).run(config)
    cached("demo", "key", lambda: {"value": to_array(1)})
    ask(STORY, QUESTION, model="frequency").save("page.html")
    assert not any(map(Path.exists, drafts)) and Path(".0123abcd.not-ours.txt").exists()


@pytest.mark.parametrize(
    "text",
    [json.dumps(HUB), "story,question,options,answer\nA fox met a \x1b[1mh\u00aden\x1b[0m.,The ___ hid.,fox|hen,hen"],
)
def test_questions_copied_from_a_page_or_a_terminal_are_read(cli, text):
    Path("copied").write_text(f"```text\n{text}\n```\n", encoding="utf-8")
    [row] = json.loads(cli("evaluate", "copied", "--model", "frequency", "--json").out)["rows"]
    assert row["scores"] == {"fox": 0.5, "hen": 0.5}
