"""Files of questions as people save them."""

import csv
import gzip
import io
import json
import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import shell
from hypothesis import given
from hypothesis import strategies as st

from knreader.api import ask, evaluate
from knreader.cloze import prepare
from knreader.cloze.dataset import configure
from knreader.core.files import InputError
from knreader.data.cbt import read_cbt
from knreader.data.question_files import own_splits, read_questions
from knreader.data.sources import SAMPLE

ROWS = [
    {
        "id": "a",
        "story": '"Run," said a fox. A hen ran; the hen hid.',
        "question": "The ___ hid.",
        "options": ["fox", "hen"],
        "answer": "hen",
    },
    {
        "id": "b",
        "story": "An owl, a cat and an owl saw a dog.",
        "question": "The ___ barked.",
        "options": ["owl", "cat", "dog"],
        "answer": "dog",
    },
]
BARRED = [row | {"options": "|".join(row["options"])} for row in ROWS]


def as_csv(rows, title="", **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return (title + text.getvalue()).encode()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_workbook(rows, **options):
    pd.DataFrame(rows).to_excel(content := io.BytesIO(), index=False, **options)
    return content.getvalue()


def renamed(rows, **names):
    return [{names.get(name, name): value for name, value in row.items()} for row in rows]


SAVED = {
    "json lines": as_lines(ROWS),
    "json": json.dumps(ROWS, indent=2).encode(),
    "gzip": gzip.compress(as_lines(ROWS)),
    "parquet": pd.DataFrame(ROWS).to_parquet(),
    "csv": as_csv(BARRED),
    "workbook": as_workbook(BARRED, startrow=2, startcol=1),
    "a title with a number": as_csv(BARRED, "1 March quiz,,,,\n"),
    "twins": as_lines(
        [row | {"options": row["options"] * 2, "answer": "D" if n == 0 else "C"} for n, row in enumerate(ROWS)]
    ),
    "a lone underscore": as_lines([row | {"question": row["question"].replace("___", " _ ")} for row in ROWS]),
    "ids as the index": pd.DataFrame(ROWS).set_index("id").to_parquet(),
    "csv of arrays": as_csv([row | {"story": [row["story"]], "options": np.array(row["options"])} for row in ROWS]),
    "pandas' csv": pd.DataFrame(ROWS).to_csv().encode(),
    "excel": b"\xef\xbb\xbf"
    + as_csv(BARRED, "My questions;;\r\n;;\r\n", delimiter=";", quoting=csv.QUOTE_ALL)
    + b";;;;\r\n",
    "bare tabs": as_csv(BARRED, delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None),
    "other names": as_csv(renamed(BARRED, id="QID", story="Passage", options="Choices", answer="Correct Answer")),
    "letters": as_lines([row | {"answer": letter} for row, letter in zip(ROWS, "Bc", strict=True)]),
    "labels": as_lines(renamed([row | {"answer": n} for n, row in enumerate(ROWS, 2)], answer="label")),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_content_decides_and_not_the_name(cli, form):
    Path("questions.tsv").write_bytes(SAVED[form])
    Path("questions.ans").write_text("A\n")
    found = json.loads(cli("evaluate", "questions.tsv", "--model", "frequency", "--json").out)
    assert [(row.pop("question"), row.pop("facts")) for row in found["rows"]] == [(row["question"], []) for row in ROWS]
    assert found["rows"] == [
        {"id": "a", "prediction": "hen", "answer": "hen", "scores": {"fox": 1 / 3, "hen": 2 / 3}},
        {"id": "b", "prediction": "owl", "answer": "dog", "scores": {"owl": 0.5, "cat": 0.25, "dog": 0.25}},
    ]
    assert found["accuracy"] == 0.5 and found["interval"] == pytest.approx([0.0945, 0.9055], abs=1e-4)  # Wilson's


def test_memory_and_standard_input_do_as_well_as_a_file():
    piped = shell("knreader", "evaluate", "-", "--model", "frequency", "--json", input=SAVED["csv"].decode())
    assert json.loads(piped.out) == evaluate(ROWS, "frequency") == evaluate(pd.DataFrame(BARRED), "frequency")


def test_hugging_faces_cbt_scores_as_cbts_own_file_does(cli):
    assert cli("build", SAMPLE / "valid" / "The_Key_in_the_Well.txt", "-o", "cbt.csv").status == 0
    rows = [
        {"sentences": one.story.splitlines(), "question": one.question}
        | {"answer": one.options[one.answer], "options": one.options}
        for one in read_cbt(Path("cbt.csv"))
    ]
    pd.DataFrame(rows).to_parquet("cbt.parquet")
    assert evaluate("cbt.parquet", "as-reader") == evaluate("cbt.csv", "as-reader")


def test_mctest_under_any_name_keeps_its_letters():
    for suffix, name in {".tsv": "mine.txt", ".ans": "mine.ans"}.items():
        shutil.copy((SAMPLE / "choice" / "sample.test.tsv").with_suffix(suffix), name)
    found = evaluate("mine.txt", "window-distance")
    options = [question.options for question in read_questions("mine.txt")]
    assert [own["ABCD".index(one)] for own, one in zip(options, found["predictions"], strict=True)] == [
        row["prediction"] for row in found["rows"]
    ]


def test_many_own_questions_are_prepared_once_for_all_seeds(cli, monkeypatch):
    assert cli("build", SAMPLE / "valid" / "The_Key_in_the_Well.txt", "-o", "mine.txt").status == 0

    def fingerprint(**settings):
        return prepare.prepare(configure("smoke", questions="mine.txt", **settings)).fingerprint

    usual, rewired = fingerprint(), fingerprint(control="rewired")
    monkeypatch.setattr(prepare, "_MANY", 1)
    assert fingerprint() == usual != rewired == fingerprint(control="rewired")
    monkeypatch.delattr(prepare, "own_split")
    assert fingerprint(seed=2) == usual


def test_openbookqa_has_its_published_size(real_data):
    questions = read_questions(real_data("openbookqa*/**/dev.jsonl"))
    assert len(questions) == 500 and {(len(one.options), one.answer >= 0, one.facts) for one in questions} == {
        (4, True, ())
    }


def test_questions_with_no_answers_get_predictions(cli):
    Path("open.jsonl").write_bytes(as_lines([row | {"answer": None} for row in ROWS]))
    assert cli("evaluate", "open.jsonl", "--model", "frequency").out == "a\then\nb\towl\n"
    assert evaluate("open.jsonl", "sliding-window")["accuracy"] is None


TEXT = st.text("ab,;\"'\t é", min_size=1, max_size=8).map(lambda text: " ".join(f"x{text}y".split()))


@given(
    st.lists(st.tuples(TEXT, st.lists(TEXT, min_size=2, max_size=4, unique=True)), min_size=1, max_size=3),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_spreadsheet(tmp_path_factory, asked, separator):
    rows = [{"question": question, "options": "|".join(options), "answer": options[-1]} for question, options in asked]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(as_csv(rows, delimiter=separator))
    assert [(one.question, list(one.options), one.answer) for one in read_questions(path)] == [
        (question, options, len(options) - 1) for question, options in asked
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (as_lines(ROWS)[:-9], ["line 2", "not valid JSON"]),
        (SAVED["parquet"][:-9], ["damaged or cut off"]),
        (as_lines([ROWS[0], ROWS[1] | {"answer": "wolf"}]), ["line 2", "'wolf' is not among"]),
        (as_lines([ROWS[0] | {"answer": 1}]), ["--answers from-0 or --answers from-1"]),
        (as_lines([ROWS[0] | {"options": "fox, hen"}]), ["line 1", "between bars"]),
        (as_lines([ROWS[0] | {"options": ["hen", "hen"]}]), ["line 1", "different options"]),
        (as_lines([ROWS[0] | {"options": ["hen", "wolf"]}]), ["line 1", "'wolf' is not in the story"]),
        (as_lines([ROWS[0] | {"story": "hen " * 100_001}]), ["line 1", "limit of 100,000"]),
        (as_lines([ROWS[0], ROWS[1] | {"question": "Who barked?"}]), ["line 2", "needs one XXXXX"]),
        (as_csv(renamed(BARRED, options="picks")), ["no column for options", "'picks'", "--column"]),
        (b"question,options\nThe ___ hid, at last.,fox|hen\n", ["line 2", "3 cells under 2 columns"]),
        (b'question,options\n"The ___ hid.,fox|hen\n', ["quotation mark"]),
        (b"question,options\n", ["no questions"]),
        (SAVED["workbook"][:-99], ["damaged or cut off"]),
        (as_lines([ROWS[0] | {"question": "y" * 100_001}]), ["line 1", "100,000 characters"]),
        (as_lines([ROWS[0] | {"answer": [0, 1]}]), ["line 1", "'answer' holds 2 answers"]),
        (b"question,A,B,C,answer\n1+2?,2,3,4,3\n1+1?,2,3,4,2\n2+2?,2,3,4,1\n", ["line 4", "'1' is not among"]),
        (b"question,A,B,C,label\nWho?,x,y,z,1\nWhy?,x,y,z,2\n", ["--answers from-0 or --answers from-1"]),
        (b"question,A,B,C,answer_index\n1+1?,1,2,3,1\n", ["give --answers from-0 or --answers from-1"]),
        (b"question,options,label\n1+2?,2|3|4,3\n1+1?,3|1|2,2\n", ["--answers text or --answers from-1"]),
        (b"question,A,B,correct,gold\nWho?,x,y,0,B\n", ["'correct', 'gold'", "--column answer="]),
        (b"question,A,B,C,answer\nWho?,x,y,z,B\nIs it?,yes,no,B\n", ["line 3", "4 cells under 5"]),
        (b"question,A,B,B,answer\nWho?,x,y,z,B\n", ["line 1", "'B' twice"]),
        (b"Tale,question,options\nA fox came by. The hen ran off.,Who ran?,fox|hen\n", ['--column story="Tale"']),
        (b"story,question,options\nA fox saw a hen.,Who saw?,fox|hen\n,Who was seen?,fox|hen\n", ["line 3", "above"]),
        (b"1,Who ran?,fox,hen,owl,cat,20,B\n", ["line 1", "--column question=", "no header"]),
        (b"question,A,B,C,D,answer\nWho?,fox,,hen,owl,C\n", ["line 2", "option 2 is empty"]),
        (b"question,options,answer,Answer\nWho?,fox|hen,fox,hen\n", ["line 1", "'Answer' twice"]),
    ],
)
def test_a_flaw_is_named_with_its_place(cli, content, words):
    Path("bad").write_bytes(content)
    assert cli("evaluate", "bad", "--model", "frequency").refused("bad", *words)


def answers_of(questions):
    return [one.options[one.answer] if one.answer >= 0 else None for one in questions]


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("question,A,B,C,answer\nQ?,x,y,z,0.0\nR?,x,y,z,2.0\nS?,x,y,z,", {}, ["x", "z", None]),
        ('{"query": "Q?", "choices": ["x", "y"], "gold": [0]}', {}, ["x"]),
        ('{"question": "Q?", "choices": ["1", "0"], "answer": 0}', {}, ["1"]),
        ("question,options,answer\nQ?,B) x|A) y,A", {}, ["A) y"]),
        ("question,options,answer\nQ?,A) x|B) y|C) x,C", {}, ["x"]),
        ("question,option1,option2,answer\nQ?,x,y,Option 2", {}, ["y"]),
        ("question,options,answer,label\nQ?,x|y|z,y,1", {}, ["y"]),
        ("question,options,answer,label\nQ?,x|y,y,easy\nR?,x|y,x,hard", {}, ["y", "x"]),
        ("question,options,answer\nQ?,10|20|30,0\nR?,15|25|35,2", {}, ["10", "35"]),
        ("question,options,label\nQ?,0|5|9,0\nR?,7|8|9,2", {}, ["0", "9"]),
        ('{"query": "Q?", "choices": "x|y", "gold": "y", "meta": {"a": 1, "b": 2, "c": 3, "d": 4}}', {}, ["y"]),
        ("question,options,answer\nQ?,an|a|the,A\nR?,an|a|the,C", {}, ["an", "the"]),
        ("story,question,options,answer\nA fox.,Q?,fox|hen,A\n-,R?,fox|hen,B", {}, ["fox", "hen"]),
        ("Q?,x,y,B\nR?,x,y,A", {"question": 1, "options": "2,3", "answer": 4}, ["y", "x"]),
        ('{"question": "Q?", "wrong": "x", "correct_answer": "y"}', {"options": "correct_answer,wrong"}, ["y"]),
        ('{"sentence": "So _ ran.", "option1": "x", "option2": "y", "answer": "2"}', {"question": "sentence"}, ["y"]),
        (
            ',Quiz,,,,\n,Question - short,Answer 1 - short,Answer 2 - short,"Time, s",Correct one\n1,Q?,x,y,20,2',
            {"question": "Question", "options": ["Answer 1", "Answer 2"], "answer": "Correct"},
            ["y"],
        ),
    ],
)
def test_keys_and_layouts(text, columns, expected):
    Path("mine").write_text(text)
    assert answers_of(read_questions("mine", columns=columns)) == expected


KEYS = {  # each style's reading, and how it writes the nth of some options
    "text": ("text", lambda options, n: options[n]),
    "letter": ("letter", lambda options, n: "ABCD"[n]),
    "small letter": ("letter", lambda options, n: "abcd"[n]),
    "from 0": ("from-0", lambda options, n: n),
    "from 1": ("from-1", lambda options, n: n + 1),
    "digits": ("from-1", lambda options, n: str(n + 1)),
    "float": ("from-0", lambda options, n: float(n)),
    "list": ("from-0", lambda options, n: [n]),
}
LAYOUTS = [
    lambda options: {"options": options},
    lambda options: {"choices": "|".join(options)},
    lambda options: dict(zip("ABCD", options, strict=True)),
    lambda options: {f"option {n}": option for n, option in enumerate(options, 1)},
    lambda options: {"options": dict(zip("ABCD", options, strict=True))},
    lambda options: {"choices": {"text": options, "label": list("ABCD")}},
]
WRITERS = [
    as_lines,
    lambda rows: json.dumps(rows, indent=1).encode(),
    lambda rows: pd.DataFrame(rows).to_parquet(),
    as_workbook,
    lambda rows: as_csv(rows, lineterminator="\n"),
    lambda rows: b"\xef\xbb\xbf" + as_csv(rows, delimiter=";"),
    lambda rows: gzip.compress(as_csv(rows, delimiter="\t", lineterminator="\r")),
]


@pytest.mark.parametrize("style", KEYS)
def test_every_layout_gives_the_same_answers_or_a_refusal(style):
    rng, (reading, key), read = random.Random(style), KEYS[style], 0
    for layout in LAYOUTS:
        for write in WRITERS:
            words = rng.choice(["0 1 2 3 4", "1 2 3 4", "1 2 3 hen fox 2.5", "hen fox owl café", "hen a 1 1 1 fox"])
            asked = [(rng.sample(words.split(), 4), rng.randrange(4)) for _ in range(rng.choice([1, 2, 3, 12]))]
            column = rng.choice(["answer", "gold", "Correct answer"] + ["answer_index"] * reading.startswith("from"))
            rows = [{"question": "Which?", **layout(options), column: key(options, n)} for options, n in asked]
            Path("mine").write_bytes(write(rows))
            expected = [options[n] for options, n in asked]
            assert answers_of(read_questions("mine", reading)) == expected
            try:
                assert answers_of(read_questions("mine")) == expected, rows
                read += 1
            except InputError as error:
                assert "--answers" in str(error)
    assert read >= 10  # a reader that refused everything would pass the rest


def test_the_user_is_told_how_a_file_was_read(cli):
    rows = renamed([row | {"answer": 1, "topic": "farm", "fact": "Hens hide."} for row in BARRED], story="Tale")
    Path("mine.csv").write_bytes(as_csv(rows))
    done = cli("evaluate", "mine.csv", "--model", "frequency", "--column", "story=Tale", "--answers", "from-0")
    assert done.out.startswith("Accuracy 50.00%")
    assert all(w in done.err for w in ["story in 'Tale'", "facts in 'fact'", "read as from-0", "not used: 'topic'"])
    assert cli("evaluate", "mine.csv", "--model", "frequency", "--column", "story=Tail").refused("'Tail'", "'Tale'")


def test_ties_make_no_accuracy(cli):
    Path("bare.jsonl").write_bytes(
        as_lines([row | {"story": "", "question": f"{row['story']} Who hid?"} for row in ROWS])
    )
    assert cli("evaluate", "bare.jsonl", "--model", "sliding-window").refused("nothing to read")
    assert evaluate([row | {"story": ""} for row in ROWS], "sliding-window")["accuracy"] is None
    assert evaluate([ROWS[0] | {"story": "A fox met a hen."}], "frequency")["accuracy"] is None
    assert evaluate(ROWS[:1], "frequency")["interval"] == pytest.approx([0.2065, 1], abs=1e-4)  # Wilson's


def test_evaluate_and_ask_take_the_same(capsys):
    german = {"story": "Fuchs jagt Henne, jedoch entkommt Henne schnell.", "question": "Die _ lief."}
    evaluate([german | {"options": ["Fuchs", "Henne"]}], "as-reader", [])
    [warning] = ask(*german.values(), "Fuchs,Henne", model="as-reader", kb=[]).evidence["notes"]
    assert capsys.readouterr().err.count(warning) == 2
    with pytest.raises(InputError, match="write device='cpu'"):
        evaluate(ROWS, "frequency", None, "cpu")
    with pytest.raises(InputError, match="have a strength"):
        evaluate(ROWS, "frequency", None, 2)


COUNTED = [{"story": f"Tom had 2 hens and 1 fox on day x{n}.", "question": "He had ___ hens."} for n in range(12)]
COUNTED = [row | {"options": "2|1", "answer": "2"} for row in COUNTED]


def test_a_run_on_a_file_that_needs_flags_is_repeated_by_its_command(cli):
    Path("mine.csv").write_bytes(as_csv(renamed(COUNTED, story="Tale")))
    flags = ["--model", "as-reader", "--questions", "mine.csv", "--preset", "smoke", "--budget", 32]
    assert cli("train", *flags, "--column", "story=Tale").refused("--answers text")
    assert cli("train", *flags, "--column", "story=Tale", "--answers", "text").status == 0
    [run] = json.loads(cli("runs", "--json").out)["runs"]
    again = cli(*run["command"].split()[1:])
    assert run["name"] in again.out and "Training" not in again.err
    [copy] = Path("runs", "questions").iterdir()
    assert answers_of(read_questions(copy)) == ["2"] * 12


def test_test_questions_stay_out_of_training():
    rows = [row | {"answer": "A", "split": "test" if n < 3 else ""} for n, row in enumerate(COUNTED)]
    Path("mine").mkdir()
    Path("mine/train.jsonl").write_bytes(as_lines(rows))
    assert [one.id for one in own_splits("mine")["test"]] == [1, 2, 3]
    assert min(one.id for one in own_splits("mine")["train"]) == 4
    Path("mine/dev.jsonl").write_bytes(as_lines([rows[5] | {"question": "HE had ___ hens.", "options": "2|Tom"}]))
    with pytest.raises(InputError, match=r"dev.jsonl, line 1: .* also in training .*train.jsonl, line 6"):
        own_splits("mine")


def test_an_output_replaces_only_its_own_kind(cli, monkeypatch):
    def write_pack(path):
        with tarfile.open(path, "w:xz") as archive:
            archive.add("mine.csv", "knreader-pack/run.py")

    monkeypatch.setattr("knreader.study.pack.write_pack", write_pack)
    Path("mine.csv").write_bytes(SAVED["csv"])
    book = SAMPLE / "valid" / "The_Key_in_the_Well.txt"
    asking = ["ask", book, "--question", "The ___ fell.", "--candidates", "key,well", "--model", "frequency", "--html"]
    for name, command in {"page": asking, "pack": ["pack", "-o"], "built.gz": ["build", book, "-o"]}.items():
        assert cli(*command, "mine.csv").refused("mine.csv", "is kept")
        assert cli(*command, name).status == cli(*command, name).status == 0
    assert Path("mine.csv").read_bytes() == SAVED["csv"]
