"""What is published follows from the records, and what a notebook says of a user's run follows from that run."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, shell
from PIL import Image
from scipy import stats

from knreader.cli import knreader as commands
from knreader.cloze.readers import SHIPPED
from knreader.core.cache import digest
from knreader.core.readers import configure_any
from knreader.experiments import comparison, facts, precision, verdicts
from knreader.experiments.shipped import votes_digest
from knreader.experiments.written_cases import CASES, read_cases, weights_digest
from knreader.study import report as reports
from knreader.study.exhibits import Plot
from knreader.study.experiment import each_of, in_words
from knreader.study.intervals import BLOCKS, Estimate, verdict
from knreader.study.papers import BASELINE, HEADLINE
from knreader.study.report import ExperimentRunner, published_exhibits
from knreader.study.results import Condition, Results, load_results, made_up
from knreader.study.runs import read_record, run_name, write_record

NOTEBOOKS = [*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/[!.]*/*.ipynb")]


@pytest.fixture(scope="module")
def results():
    return load_results(ROOT / "results", "cpu", study=None)


@pytest.fixture
def no_drawing(monkeypatch):
    "Rendering takes most of a report's time. Returns the captions of the plots that would have been saved."
    captions = {}
    monkeypatch.setattr(Plot, "save", lambda plot, _: captions.update({plot.name: plot.caption}))
    return captions


def cells_of(notebook):
    return json.loads(notebook.read_text())["cells"]


def prose(notebook):
    return ["".join(cell["source"]) for cell in cells_of(notebook) if cell["cell_type"] == "markdown"]


def shown(notebook):
    outputs = [one for cell in cells_of(notebook) for one in cell.get("outputs", [])]
    return "\n".join("".join(one.get("data", {}).get("text/markdown", "")) for one in outputs)


def test_the_committed_tables_and_pages_follow_from_the_records(cli, no_drawing):
    for name in ("results", "docs"):
        shutil.copytree(ROOT / name, name)
    shutil.copytree(ROOT / "figures", "figures", ignore=shutil.ignore_patterns("*.md", "*.csv", "*.tex"))
    shutil.copy(ROOT / "README.md", "README.md")
    Path("nbs").mkdir()
    notebooks = [Path(shutil.copy(path, "nbs")) for path in ROOT.glob("nbs/exp_*.ipynb")]
    pages = [Path("README.md"), *Path("docs").glob("*.md")]
    for page in pages:  # empty every place, so that one which the report doesn't fill is noticed
        page.write_text(re.sub(r"(<!-- \w+: \w+ -->\n).*?(<!-- end -->)", r"\1\2", page.read_text(), flags=re.S))

    found = json.loads(cli("report", "--json").out)
    assert found["runs"] == len(list(Path("results").glob("cpu-*.json")))
    assert {path.name for path in Path("figures").glob("*.csv")} == {path.name for path in ROOT.glob("figures/*.csv")}
    for path in [*pages, *Path("figures").glob("*.md"), *Path("figures").glob("*.csv")]:
        assert path.read_text() == (ROOT / path).read_text(), f"{path} is out of date: run knreader report"
    for path in notebooks:
        assert shown(path) == shown(ROOT / path) != "", f"{path} lacks its result: run knreader report"
    assert no_drawing.keys() == {path.stem for path in ROOT.glob("figures/*.png")}
    for name, caption in no_drawing.items():
        with Image.open(ROOT / f"figures/{name}.png") as picture:
            assert picture.info["Description"] == caption


def test_a_users_copy_has_its_own_conclusion_and_not_the_published_one():
    Path("nbs").mkdir()
    source = Path(shutil.copy(ROOT / "nbs/exp_facts.ipynb", "nbs"))
    [finding] = [cell for cell in prose(source) if cell.startswith("**Published finding.**")]
    status, _, err = shell("papermill", source, "-p", "facts", 7, "-p", "seeds", 2)
    assert status == 0, err

    copy = Path("runs/exp_facts.ipynb")
    assert finding not in prose(copy) and "Preset cpu" not in copy.read_text()
    gain = pd.read_csv("runs/figures/facts.csv").iloc[1]
    said = f"7 facts against AS Reader: {gain['Test gain']:+z.1f} ± {gain['Test gain ±']:.1f} points"
    assert f"{said}; gain or loss can't be told yet: under three seeds." in shown(copy)
    assert said in err


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("nbs/exp_*.ipynb")), ids=lambda path: path.stem)
def test_a_typed_finding_stands_in_the_section_that_a_users_copy_lacks(notebook):
    section, found_in = "", []
    for cell in prose(notebook):
        section = cell.splitlines()[0] if cell.startswith("## ") else section
        if "**Published finding.**" in cell:
            found_in.append(section)
    assert set(found_in) == {"## The published result"}


@pytest.mark.parametrize(
    ("tenths", "said"), [(7, "a real gain"), (5, "a real loss"), (6, "can't be told at this size")]
)
def test_the_conclusion_follows_the_runs(tenths, said):
    readers = [(BASELINE["CN"], 6), (HEADLINE["CN"], tenths)]
    records = [made_up(one, seed, np.arange(1000) % 10 < right) for one, right in readers for seed in (1, 2, 3)]
    assert in_words(facts.facts_experiment(50), Results(records, "cpu")).endswith(f"{said}.")


def test_missing_runs_leave_empty_cells_and_no_verdict():
    experiments = [comparison.EXPERIMENT, verdicts.EXPERIMENT]
    assert list(published_exhibits(Path(), Results([], "cpu"), experiments)) == []

    one_run = Results([made_up(BASELINE["CN"], 1, [1, 0, 1, 1])], "cpu")
    outputs = [output for experiment in experiments for output in experiment.all_outputs()]
    for exhibit in (exhibit for output in outputs for exhibit in each_of(output(one_run))):
        exhibit.save(Path("figures"))
    table = pd.read_csv("figures/comparison.csv")
    assert list(table["Seeds"]) == [1, 0, 0, 0] and list(table["Test"].dropna()) == [75]
    assert set(pd.read_csv("figures/verdicts.csv")["Verdict"].dropna()) == {"can't be told yet: under three seeds"}


def test_a_run_is_missing_until_it_is_tested():
    record = made_up(BASELINE["CN"], 2, [1, 0])
    untested = replace(record, scores={"valid": record.scores["valid"]})
    none, before, after = (set(reports.missing_runs(Results(runs, "cpu"))) for runs in ([], [untested], [record]))
    assert none == before and before - after == {"model=as-reader seed=2"}


def test_no_verdict_changes_under_banerjees_wider_interval(results):
    count = verdicts.COMPARISONS

    def widened(gain):  # each part of the variance gets the t value of its own degrees of freedom
        seeds, level = stats.sem(gain.each) ** 2, 1 - 0.025 / count
        margin = np.sqrt(stats.t.ppf(level, [len(gain.each) - 1, BLOCKS - 1]) ** 2 @ [seeds, gain.error**2 - seeds])
        assert margin > gain.margin(count)
        return Estimate(gain.each, margin / stats.norm.ppf(level), np.inf)

    for claim in verdicts.CLAIMS:
        gains = [results.gain(claim.better, other, "test") for other in claim.worse]
        assert verdict(list(map(widened, gains)), claim.size, count) == verdict(gains, claim.size, count), claim.words


def test_a_gain_keeps_the_credit_for_ties(results):
    distance, window = (Condition(name, "MCTest", {"model": name}) for name in ("window-distance", "sliding-window"))
    difference = results.accuracy(distance, "test").mean - results.accuracy(window, "test").mean
    assert results.gain(distance, window, "test").mean == pytest.approx(difference)
    assert difference == pytest.approx(4.77, abs=0.005)


def test_a_table_leads_to_the_records_that_it_shows(results):
    table, sources = next(published_exhibits(ROOT, results, [precision.EXPERIMENT]))
    listed = [read_record(ROOT / path) for path in re.findall(r"results/[\w.-]+json", sources)]
    exact = [record.scores["test"].accuracy for record in listed if record.config.precision == "fp32"]
    assert len(listed) == 6 and "papermill nbs/exp_precision.ipynb -p seeds study" in sources
    assert 100 * np.mean(exact) == pytest.approx(table.frame["Test"][0])


def test_a_records_command_asks_for_the_same_run():
    listed = json.loads(shell("knreader", "runs", "--published", "--json", cwd=ROOT).out)["runs"]
    assert len(listed) == len(list(ROOT.glob("results/*.json")))
    for run in listed:
        record, (_, command, *arguments) = read_record(ROOT / f"results/{run['name']}.json"), run["command"].split()
        flags = commands.commands[command].make_context(command, arguments).params
        settings = {name: value for name, value in flags.items() if value is not None and name in vars(record.config)}
        assert run_name(configure_any(**settings), record.data["origins"]) == run["name"]


def test_runs_in_another_setting_stand_beside_the_study_and_displace_nothing(results, no_drawing, monkeypatch):
    Path("results").mkdir()
    study = results.runs(BASELINE["CN"])
    for record in study.values():
        write_record(Path("results", f"{record.name}.json"), record)
    official = dict.fromkeys(study[1].data["kinds"], "official")
    others = [
        replace(study[1], name="official", data=study[1].data | {"kind": "official", "kinds": official}),
        replace(study[2], name="paper-run", config=BASELINE["CN"].config("paper", seed=2)),
    ]
    for record in others:
        write_record(Path("results", f"{record.name}.json"), record)
    only = {"comparison": comparison.EXPERIMENT, "verdicts": verdicts.EXPERIMENT}
    monkeypatch.setattr(reports, "all_experiments", lambda: only)
    ExperimentRunner(preset="paper", data="stand-in", publish=True).finish()

    assert pd.read_csv("figures/comparison.csv")["Seeds"][0] == 5
    beside = pd.read_csv("figures/settings_accuracy.csv").query("Experiment == 'comparison'")
    settings = zip(beside["Preset"], beside["Data"].str[:8], beside["Seeds"], strict=True)
    assert list(settings) == [("cpu", "stand-in", 5), ("cpu", "official", 1), ("paper", "stand-in", 1)]
    expected = [100 * record.scores["test"].accuracy for record in others]
    for accuracies in (beside["Test"], pd.read_csv("figures/settings.csv")["AS Reader"]):
        assert list(accuracies[1:]) == pytest.approx(expected, abs=0.001)
    assert "results/official.json" in Path("figures/settings.md").read_text()


def test_the_records_stay_small():
    assert sum(path.stat().st_size for path in (ROOT / "results").rglob("*.json")) < 20_000_000


def test_no_notebook_keeps_the_state_of_its_progress_bars():  # which nbdev_clean leaves in, though no cell shows it
    assert NOTEBOOKS and [path for path in NOTEBOOKS if "widgets" in json.loads(path.read_text())["metadata"]] == []


def test_every_link_leads_somewhere():
    written = [path for folder in (".", "docs", "figures", "knreader/weights") for path in (ROOT / folder).glob("*.md")]
    pages = {path: path.read_text() for path in written} | {path: "\n".join(prose(path)) for path in NOTEBOOKS}
    links = [path.parent / to for path, text in pages.items() for to in re.findall(r"\]\(([\w./-]+)[#)]", text)]
    assert len(links) > 50 and [link for link in links if not link.exists()] == []

    for path, text in pages.items():
        for to, anchor in re.findall(r"\]\(([\w./-]+\.md)#([\w-]+)\)", text):
            headings = re.findall(r"^#+ (.*)", (path.parent / to).read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (path, to)


def test_the_written_cases_and_their_readers_are_the_ones_that_were_measured():
    halves = {}
    for name, start in {"written_cases": "", "ordinary_cases": "ordinary_"}.items():
        measured = json.loads((ROOT / "results" / "measured" / f"{name}.json").read_text())
        halves |= {start + half: own for half, own in measured["halves"].items()}
    present = {path.stem: (digest(read_cases(path.stem)), weights_digest()) for path in CASES.iterdir()}
    assert {half: (own["cases"], own["weights"]) for half, own in halves.items()} == present, "run exp_written_cases"


def test_the_shipped_readers_are_the_ones_that_were_measured():
    measured = json.loads((ROOT / "results" / "measured" / "shipped.json").read_text())
    assert measured["weights"] == digest(list(SHIPPED.values())), "run exp_shipped again"
    votes = json.loads((ROOT / "results" / "measured" / "shipped_votes.json").read_text())
    assert votes["weights"] == votes_digest(), "run exp_shipped again"
    assert sum(path.stat().st_size for path in SHIPPED.values()) < 15_000_000
