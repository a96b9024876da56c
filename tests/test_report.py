"""What is published follows from the records."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, shell
from scipy import stats

from knreader.cli import knreader as commands
from knreader.cloze.readers import SHIPPED
from knreader.core.cache import digest
from knreader.core.readers import configure_any
from knreader.experiments.verdicts import CLAIMS, COMPARISONS
from knreader.experiments.written_cases import CASES, read_cases, weights_digest
from knreader.study import report as reports
from knreader.study.exhibits import Plot
from knreader.study.intervals import BLOCKS, Estimate, verdict
from knreader.study.papers import BASELINE, DISTANCE, WINDOW
from knreader.study.report import ExperimentRunner
from knreader.study.results import load_results
from knreader.study.runs import read_record, run_name, write_record


def saved_text(notebook):
    outputs = [one for cell in json.loads(notebook.read_text())["cells"] for one in cell.get("outputs", [])]
    return [one["data"].get("text/markdown") for one in outputs]


def test_the_committed_tables_and_pages_follow_from_the_records(cli):
    for name in ("results", "docs"):
        shutil.copytree(ROOT / name, name)
    shutil.copy(ROOT / "README.md", "README.md")
    Path("nbs").mkdir()
    notebooks = [Path(shutil.copy(path, "nbs")) for path in ROOT.glob("nbs/exp_*.ipynb")]
    pages = [Path("README.md"), *Path("docs").glob("*.md")]
    for page in pages:  # empty every table, so that one which the report doesn't fill is noticed
        page.write_text(re.sub(r"(<!-- \w+: \w+ -->\n).*?(<!-- end -->)", r"\1\2", page.read_text(), flags=re.S))

    found = json.loads(cli("report", "--json").out)
    assert found["runs"] == len(list(Path("results").glob("cpu-*.json")))
    made = {path.name for path in Path("figures").iterdir()}
    assert made == {path.name for path in (ROOT / "figures").glob("*.*")}
    for path in [*pages, *(path for path in Path("figures").iterdir() if path.suffix in (".md", ".csv", ".tex"))]:
        assert path.read_text() == (ROOT / path).read_text(), f"{path} is out of date: run knreader report"
    for path in notebooks:
        assert saved_text(path) == saved_text(ROOT / path) != [], f"{path} lacks its result: run knreader report"


def test_a_gain_has_one_interval_wherever_it_stands():
    def margin(table, column, **row):
        found = pd.read_csv(ROOT / f"figures/{table}.csv")
        return found[(found[list(row)] == pd.Series(row)).all(axis=1)][f"{column} ±"].item()

    claim = margin("verdicts", "Our gain", Comparison="NE: KnReader against AS Reader")
    assert {margin(table, "Test gain", Task="NE", Reader="KnReader") for table in ("comparison", "controls")} == {claim}


def test_no_verdict_changes_under_banerjees_wider_interval():
    def widened(gain):  # each part of the variance gets the t value of its own degrees of freedom
        seeds, level = stats.sem(gain.each) ** 2, 1 - 0.025 / COMPARISONS
        margin = np.sqrt(stats.t.ppf(level, [len(gain.each) - 1, BLOCKS - 1]) ** 2 @ [seeds, gain.error**2 - seeds])
        assert margin > gain.margin(COMPARISONS)
        return Estimate(gain.each, margin / stats.norm.ppf(level), np.inf)

    results = load_results(ROOT / "results", "cpu")
    for claim in CLAIMS:
        gains = [results.gain(claim.better, other, "test") for other in claim.worse]
        wide, usual = (verdict(own, claim.published, COMPARISONS) for own in (list(map(widened, gains)), gains))
        assert wide == usual, claim.words


def test_a_gain_keeps_the_credit_for_ties():
    results = load_results(ROOT / "results", "cpu", "mctest")
    distance, window = (results.accuracy(one, "test").mean for one in (DISTANCE, WINDOW))
    assert results.gain(DISTANCE, WINDOW, "test").mean == pytest.approx(distance - window)
    assert distance - window == pytest.approx(4.77, abs=0.005)


def test_a_table_leads_to_the_records_that_it_shows():
    pages = {path.name.removesuffix(".records.md"): path.read_text() for path in ROOT.glob("figures/*.records.md")}
    assert pages.keys() == {path.stem for path in ROOT.glob("figures/*.csv")}
    assert all("](../results/" in page for page in pages.values())
    listed = [read_record(ROOT / path) for path in re.findall(r"results/[\w.-]+json", pages["precision"])]
    exact = [record.scores["test"].accuracy for record in listed if record.config.precision == "fp32"]
    assert len(listed) == 6
    assert 100 * np.mean(exact) == pytest.approx(pd.read_csv(ROOT / "figures/precision.csv")["Test"][0], abs=0.001)


def test_a_records_command_asks_for_the_same_run():
    listed = json.loads(shell("knreader", "runs", "--published", "--json", cwd=ROOT).out)["runs"]
    assert len(listed) == len(list(ROOT.glob("results/*.json")))
    for run in listed:
        record, (_, command, *arguments) = read_record(ROOT / f"results/{run['name']}.json"), run["command"].split()
        flags = commands.commands[command].make_context(command, arguments).params
        settings = {name: value for name, value in flags.items() if value is not None and name in vars(record.config)}
        assert run_name(configure_any(**settings), record.data["origins"]) == run["name"]


def test_runs_in_another_setting_stand_beside_the_study_and_displace_nothing(monkeypatch):
    Path("results").mkdir()
    study = load_results(ROOT / "results", "cpu").runs(BASELINE["CN"])
    for record in study.values():
        write_record(Path("results", f"{record.name}.json"), record)
    official = dict.fromkeys(study[1].data["kinds"], "official")
    others = [
        replace(study[1], name="official", data=study[1].data | {"kind": "official", "kinds": official}),
        replace(study[2], name="paper-run", config=BASELINE["CN"].config("paper", seed=2)),
    ]
    for record in others:
        write_record(Path("results", f"{record.name}.json"), record)
    monkeypatch.setattr(Plot, "save", lambda *_: None)  # drawing takes most of a report's time
    only = {"comparison": reports.all_experiments()["comparison"]}
    monkeypatch.setattr(reports, "all_experiments", lambda: only)
    ExperimentRunner(preset="paper", data="stand-in", publish=True).finish()

    assert pd.read_csv("figures/comparison.csv")["Seeds"][0] == 5
    beside = pd.read_csv("figures/settings_accuracy.csv")
    settings = zip(beside["Preset"], beside["Data"].str[:8], beside["Seeds"], strict=True)
    assert list(settings) == [("cpu", "stand-in", 5), ("cpu", "official", 1), ("paper", "stand-in", 1)]
    expected = [100 * record.scores["test"].accuracy for record in others]
    for accuracies in (beside["Test"], pd.read_csv("figures/settings.csv")["AS Reader"]):
        assert list(accuracies[1:]) == pytest.approx(expected, abs=0.001)
    assert "results/official.json" in Path("figures/settings.records.md").read_text()


def test_the_records_stay_small():
    assert sum(path.stat().st_size for path in (ROOT / "results").rglob("*.json")) < 20_000_000


def test_no_notebook_keeps_the_state_of_its_progress_bars():  # which nbdev_clean leaves in, though no cell shows it
    paths = [*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/[!.]*/*.ipynb")]
    assert paths and [path for path in paths if "widgets" in json.loads(path.read_text())["metadata"]] == []


def test_every_link_leads_somewhere():
    pages = {
        path: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("figures/*.md")]
    }
    for path in [*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/[!.]*/*.ipynb")]:
        cells = json.loads(path.read_text())["cells"]
        pages[path] = "".join(line for cell in cells if cell["cell_type"] == "markdown" for line in cell["source"])
    links = [path.parent / to for path, text in pages.items() for to in re.findall(r"\]\(([\w./-]+)[#)]", text)]
    assert len(links) > 50 and [link for link in links if not link.exists()] == []


def test_the_written_cases_and_their_readers_are_the_ones_that_were_measured():
    halves = json.loads((ROOT / "results" / "measured" / "written_cases.json").read_text())["halves"]
    present = {path.stem: (digest(read_cases(path.stem)), weights_digest()) for path in CASES.iterdir()}
    assert {half: (own["cases"], own["weights"]) for half, own in halves.items()} == present, "run exp_written_cases"


def test_the_shipped_readers_are_the_ones_that_were_measured():
    measured = json.loads((ROOT / "results" / "measured" / "shipped.json").read_text())
    assert measured["weights"] == digest(list(SHIPPED.values())), "run exp_shipped again"
    assert sum(path.stat().st_size for path in SHIPPED.values()) < 15_000_000
