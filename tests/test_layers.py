"""The book can be read in order: a chapter's code imports only from the chapters before it."""

import ast
import json
import re
import sys

import pytest
from conftest import ROOT, shell

FOLDERS = ["core", "data", "knowledge", "kernels", "cloze", "mctest", "votes", "pretrained", "study", "answers"]
CHAPTERS = [path for folder in FOLDERS for path in sorted((ROOT / "nbs" / folder).glob("*.ipynb"))]


def exported_code(path):
    cells = ("".join(cell["source"]) for cell in json.loads(path.read_text("utf-8"))["cells"])
    return "\n".join(cell for cell in cells if cell.startswith("#| export"))


def module_of(path):
    return f"knreader.{path.parent.name}.{re.sub(r'^[0-9]+_', '', path.stem)}"


def test_a_chapter_imports_only_from_those_before_it():
    later, ahead = [module_of(path) for path in CHAPTERS], []
    for path in CHAPTERS:
        later.pop(0)
        imports = {node.module for node in ast.parse(exported_code(path)).body if isinstance(node, ast.ImportFrom)}
        ahead += [f"{path.name} imports {module}" for module in imports.intersection(later)]
    assert len(CHAPTERS) > len(FOLDERS) and ahead == []


@pytest.mark.parametrize("module", ["knreader", "knreader.ask", "knreader.cli"])
def test_a_light_import_loads_no_large_library(module):
    program = f"import sys, {module}; print(*{{'torch', 'pandas', 'matplotlib', 'spacy'}} & set(sys.modules))"
    assert shell(sys.executable, "-c", program) == (0, "\n", "")
