"""Every test works in its own folder with no data, unless it asks for the real data. All share the converted models."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from knreader.cli import main
from knreader.core.cache import cache_folder
from knreader.data.books import has_spacy_model
from knreader.data.sources import data_folder, find
from knreader.kernels.bigru import has_kernel, kernel_library

ROOT = Path(__file__).parent.parent
MODELS = cache_folder() / "models"
BIN = Path(sys.executable).parent
needs_spacy = pytest.mark.skipif(not has_spacy_model(), reason="needs spaCy's English model")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def compiled():
    "The folder with the compiled kernel, so that no test waits for the compiler unless it means to."
    return kernel_library().parent if has_kernel() else None


@pytest.fixture(scope="session")
def given_data():
    return data_folder()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, compiled, given_data):
    (tmp_path / "data").mkdir()
    if compiled:
        shutil.copytree(compiled, tmp_path / "cache" / "kernels")
    MODELS.mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache").mkdir(exist_ok=True)
    (tmp_path / "cache" / "models").symlink_to(MODELS)
    monkeypatch.setenv("KNREADER_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("KNREADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_default_model(tmp_path_factory, monkeypatch):
    "The language model can't be had, so the small readers answer."
    monkeypatch.setattr("knreader.answers.asking.DEFAULT_MODEL", f"lm:{tmp_path_factory.mktemp('empty')}")


@pytest.fixture
def real_data(isolated, given_data, monkeypatch):
    "Use the real data. Returns a function that finds one file of it, or skips the test."
    monkeypatch.setenv("KNREADER_DATA", str(given_data))

    def find_or_skip(pattern):
        return (find(pattern) or pytest.skip(f"needs {pattern} under KNREADER_DATA"))[0]

    return find_or_skip


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def refused(self, *words):
        "Whether this was bad input, told in one line with all these words."
        return (self.status, self.out, self.err.count("\n")) == (2, "", 1) and all(w in self.err for w in words)


@pytest.fixture
def cli(capsys):
    "Run `knreader` in this process."

    def run(*arguments):
        capsys.readouterr()
        return Outcome(main(list(map(str, arguments))), *capsys.readouterr())

    return run


def shell(*command, **options):
    "Run a program to its end."
    options = {"stdin": None if "input" in options else subprocess.DEVNULL, "timeout": 300} | options
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)
