"""Imports point one way, and only a reader's own folder knows its name."""

import ast
from pathlib import Path

import pytest
from conftest import ROOT

from knreader.core.readers import BUILT_IN, reader_named

LAYERS = [
    *["core", "data", "knowledge", "kernels", "cloze", "mctest", "pretrained", "openbook"],
    *["runs", "stats", "reporting", "answers", "bench", "experiments", "deploy", "tour"],
    *["ask", "api", "cli", "launch", "compat"],
]
PACKAGE = ROOT / "knreader"
MODULES = [path for path in PACKAGE.rglob("*.py") if not path.name.startswith("_")]


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported(path):
    "The modules of the package that a file imports, at its top or inside a function."
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            names = [".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names]
        else:
            continue
        yield from (name.split(".")[1:] for name in names if name.startswith("knreader.") and "__" not in name)


def test_a_folder_imports_only_from_those_above_it():
    pairs = {(layer_of(path), name[0]) for path in MODULES for name in imported(path)}
    assert {("cloze", "core"), ("cli", "experiments")} <= pairs
    assert {(user, used) for user, used in pairs if LAYERS.index(used) > LAYERS.index(user)} == set()
    assert {used for user, used in pairs if user == "kernels"} == {"kernels"}


def test_the_package_imports_none_of_its_old_modules():
    wanted = [Path(PACKAGE, *name[:2]) for path in MODULES for name in imported(path) if (PACKAGE / name[0]).is_dir()]
    assert [path for path in wanted if not (path.is_dir() or path.with_suffix(".py").exists())] == []


def test_no_code_outside_the_registry_branches_on_a_readers_name():
    ambiguous = {"entailment", "knreader", "teacher", "pretrained"}  # also a label, the package, or words of settings
    names, found = {name for names in BUILT_IN.values() for name in names} - ambiguous, []
    for path in (path for path in MODULES if layer_of(path) != "compat"):
        comparisons = (node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Compare))
        for node in comparisons:
            words = {one.value for one in ast.walk(node) if isinstance(one, ast.Constant)}
            if words & names or (".model " in ast.unparse(node) and words & ambiguous):
                found.append(f"{path.name}: {ast.unparse(node)}")
    assert found == []


@pytest.mark.parametrize("name", [name for names in BUILT_IN.values() for name in names])
def test_each_listed_reader_registers_itself(name):
    assert reader_named(name).study or reader_named(name).load
