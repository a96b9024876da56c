"""The commands, flags, JSON keys and Python examples of the README and the manual work as they are typed."""

import json
import re
import shlex
from pathlib import Path

import pytest
from conftest import ROOT, needs_spacy, shell

from knreader.api import SAMPLE
from knreader.cli import knreader
from knreader.study.sweeps import read_plan

PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TABLE = re.findall(r"^\| `([a-z]+(?: [a-z]+)?)\b(.*)` \| .* \| (.*) \|$", PAGES["commands.md"].split("## ")[2], re.M)

# These fetch data or train for hours, so their arguments are checked and no more. Other tests run them on small inputs.
ONLY_PARSED = ("data download", "sweep", "report --add")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.M | re.S)


def typed_lines(page):
    "The words of each command that a page shows as code."
    prose = re.sub(r"^```python\n.*?^```", "", PAGES[page], flags=re.M | re.S)
    lines = re.findall(r"^(?:    |\$ )(?:\.venv/bin/)?((?:knreader|echo|printf) .*)", prose, re.M)
    return [(line, shlex.split(line, comments=True)) for line in lines]


def command_named(words):
    command = knreader
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


@pytest.fixture(autouse=True)
def users_files(isolated):
    "The files that the manual takes for granted."
    Path("story.txt").write_text("A fox came to the barn. The dog barked, and the fox ran. The hen slept.")
    Path("facts.txt").write_text("Hens lay eggs.\nA wug can fly.\n")
    Path("facts.csv").write_text("hen,CapableOf,lay eggs\ndog,CapableOf,bark\n")
    Path("mine.csv").write_text("story,question,options,answer\nA fox saw a hen.,The ___ hid.,fox|hen,hen\n")
    rows = ({"story": f"A fox saw a hen {n} times.", "question": "The ___ hid."} for n in range(40))
    Path("mine.jsonl").write_text("\n".join(json.dumps(row | {"options": "fox|hen", "answer": "hen"}) for row in rows))
    Path("my-plan.toml").write_text(blocks("formats.md", "toml")[0])
    Path("knreader").symlink_to(ROOT / "knreader")


@needs_spacy
@pytest.mark.parametrize("page", [page for page in PAGES if typed_lines(page)])
def test_a_pages_commands_work_in_their_order(page, cli):
    for line, (program, *words) in typed_lines(page):
        if program != "knreader":
            assert shell("sh", "-c", line).status == 0
        elif " ".join(words).startswith(ONLY_PARSED):
            command, arguments = command_named(words)
            given = command.make_context(command.name, arguments).params
            assert "plan" not in given or read_plan(given["plan"]).runs
        else:
            done = cli(*words, *(["--budget", "64"] if words[0] == "train" else []))  # a preset's budget takes minutes
            assert done.status == 0 and done.out, f"{line}: {done.err}"
            assert f"$ {line}" not in PAGES[page] or f"$ {line}\n{done.out}```" in PAGES[page]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_python_runs(page):
    exec("\n".join(blocks(page, "python")), {"__name__": "manual"})


def test_the_table_of_commands_has_each_command_and_only_real_flags():
    assert {name.split()[0] for name, _, _ in TABLE} == set(knreader.commands)
    for name, usage, _ in TABLE:
        command, _ = command_named(name.split())
        flags = {flag for one in command.get_params(command.context_class(command)) for flag in one.opts}
        assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", usage)) <= flags, name


@pytest.mark.parametrize(
    "line",
    [
        "ask story.txt --question 'The ___ slept.'",
        "data status",
        "data prepare",
        "facts story.txt --question 'The ___ slept.' --candidates hen,fox --kb facts.csv",
        "evaluate mine.csv --model frequency",
        "runs",
        "notebooks copy",
        pytest.param(f"build {SAMPLE}/test/The_Bear_and_the_Bell.txt --type CN -o built.txt", marks=needs_spacy),
    ],
)
def test_the_json_keys_are_those_of_the_table(line, cli):
    [cell] = [keys for name, _, keys in TABLE if line.startswith(name)]
    found = json.loads(cli(*shlex.split(line), "--json").out)
    rows = found.get("rows") or found.get("facts") or [{}]
    assert set(found) <= set(re.findall(r"`(\w+)`", cell)) <= {*found, *rows[0]}


def test_the_examples_of_each_format_are_read(cli):
    table, cbt, mctest = (block.replace("<tab>", "\t") for block in blocks("formats.md", "text"))
    Path("owls.ans").write_text("B\n")
    for name, text, model, answers in [
        ("table.csv", table, "sliding-window", ["hen", "an owl"]),
        ("cbt.txt", cbt, "frequency", ["hen"]),
        ("owls.tsv", mctest, "sliding-window", ["An owl"]),
    ]:
        Path(name).write_text(text)
        rows = json.loads(cli("evaluate", name, "--model", model, "--json").out)["rows"]
        assert [row["answer"] for row in rows] == answers
