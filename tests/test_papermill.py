"""The main command, as people type it."""

import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT, shell

COMMAND = "papermill nbs/exp_facts.ipynb -p facts 100"
SOURCE, RESULT = Path("nbs/exp_facts.ipynb"), Path("runs/exp_facts.ipynb")


@pytest.fixture(autouse=True)
def checkout(isolated):
    SOURCE.parent.mkdir()
    shutil.copy(ROOT / SOURCE, SOURCE)
    yield
    assert SOURCE.read_bytes() == (ROOT / SOURCE).read_bytes()


IN_A_TERMINAL = f"python -c 'import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) > 0)' {COMMAND}"


@pytest.mark.parametrize("line", [IN_A_TERMINAL, f"{COMMAND} > log.txt", f"echo | {COMMAND}"])
def test_it_leaves_a_table_and_a_figure(line):
    status, out, err = shell("sh", "-c", line)
    assert status == 0, out + err
    assert all(words in out + err for words in ["embedded sample", "knreader data download", str(RESULT)])
    shown = [
        output.get("data", {}) for cell in json.loads(RESULT.read_text())["cells"] for output in cell.get("outputs", [])
    ]
    assert any("image/png" in data for data in shown)
    assert "| CN | 100 facts | 1 |" in "".join(line for data in shown for line in data.get("text/markdown", []))
    assert len(list(Path("runs").glob("*/record.json"))) == 2 and Path("runs/figures/facts.svg").exists()


@pytest.mark.parametrize(
    ("parameter", "cause"),
    [
        ("facts -1", "facts must be a whole number"),
        ("fact 100", "did you mean 'facts'"),
        ("no-such 1", "parameter"),
        ("data official", "knreader data download cbt"),
        ("publish true", "not published"),
    ],
)
def test_a_mistake_gets_one_line_and_loses_nothing(parameter, cause):
    earlier = [RESULT, Path("figures", RESULT.name)]
    for path in earlier:
        path.parent.mkdir()
        path.write_text("An earlier result.")
    assert shell("papermill", SOURCE, "-p", *parameter.split()).refused(cause)
    assert [path.read_text() for path in earlier] == ["An earlier result."] * 2
    assert list(RESULT.parent.iterdir()) == [RESULT]


def test_ctrl_c_says_how_to_go_on():
    options = {"stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True, "start_new_session": True}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen([*COMMAND.split(), "-p", "preset", "cpu"], **options) as process:
        assert any("Training" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        err = process.communicate(timeout=100)[1]
    assert "carries on" in err and "Traceback" not in err and not RESULT.exists(), err


def test_a_call_with_an_output_path_is_left_alone():
    assert shell("papermill", SOURCE, "mine.ipynb", "--prepare-only").status == 0
    assert Path("mine.ipynb").exists() and not Path("runs").exists()


def test_it_works_as_a_module_too_and_clears_a_killed_runs_draft():
    RESULT.parent.mkdir()
    RESULT.with_name(f".0123abcd.{RESULT.name}").write_text("{")
    assert shell("python", "-m", "papermill", "--prepare-only", "-p", "facts", 3, SOURCE).status == 0
    assert "facts = 3" in RESULT.read_text() and list(RESULT.parent.iterdir()) == [RESULT]


def test_the_executed_notebook_links_to_what_its_source_does():
    assert shell("papermill", SOURCE, "--prepare-only").status == 0
    source, result = (
        {(path.parent / link).resolve() for link in re.findall(r"\]\(([\w./]+\.ipynb)\)", path.read_text())}
        for path in (SOURCE, RESULT)
    )
    assert result and result <= source
