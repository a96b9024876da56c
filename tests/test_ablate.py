"""`ablate`, and readers from outside: a function, or a model behind a server. All servers listen on loopback."""

import inspect
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import needs_spacy, shell

from knreader import __version__
from knreader.answers.findings import Marks
from knreader.api import ablate, ask, evaluate
from knreader.core.cache import sha256_of
from knreader.core.files import InputError
from knreader.pretrained import outside
from knreader.study.intervals import helpfulness

FOODS = ["honey", "corn", "grass", "fish"]
KEY = "sk-not-for-any-page"


def animals(count):
    "Questions about made-up animals, each with the one fact that answers it."
    names = [f"{a}{b}{c}ug" for a in "bdfgkl" for b in "aeiou" for c in "bdfgklmnprstvz"][:count]
    diets = zip(names, np.random.default_rng(0).choice(FOODS, count), strict=True)
    rows = [
        {"question": f"What does a {name} eat?", "options": "|".join(FOODS), "answer": food}
        | {"gold fact": f"A {name} eats {food}.", "topic": ["land", "sea"][n % 2]}
        for n, (name, food) in enumerate(diets)
    ]
    return pd.DataFrame(rows)


def looks_it_up(question, options, story, facts):
    name = question.split()[3]
    return [any(name in fact.lower() and option in fact for fact in facts) for option in options]


@pytest.fixture
def files():
    "Forty questions, and the facts of the first thirty. Returns the start of the command."
    questions = animals(40)
    questions.to_csv("questions.csv", index=False)
    Path("facts.csv").write_text("\n".join(questions["gold fact"][:30]))
    Path("mine.py").write_text(inspect.getsource(looks_it_up))
    return "ablate", "questions.csv", "--kb", "facts.csv"


def report(folder):
    return {path.name: path.read_text("utf-8") for path in Path(folder).iterdir()}


def verdicts(size, chances, studies):
    "The verdicts on a reader that is right by fresh luck each time, with these chances under each condition."
    rng = np.random.default_rng(size)
    for _ in range(studies):
        right = {name: (rng.random(size) < chance).astype(int) for name, chance in chances.items()}
        yield helpfulness(*Marks(right, np.arange(size)).gains())


@pytest.mark.parametrize(("size", "studies"), [(40, 500), (400, 100)])
def test_noise_is_seldom_taken_for_help(size, studies):
    found = Counter(verdicts(size, {"none": 0.5, "facts": 0.5, "control": 0.5}, studies))
    assert max(found["helps"], found["harms"]) <= 0.05 * studies


def test_a_fact_planted_in_a_fifth_of_the_questions_is_found():
    planted = np.where(np.arange(400) % 5, 0.25, 1)
    assert Counter(verdicts(400, {"none": 0.25, "facts": planted, "control": 0.25}, 100))["helps"] >= 95


def test_a_reader_that_gains_from_any_facts_is_not_helped():
    questions = animals(200).rename(columns={"gold fact": "facts"})
    key = dict(zip(questions["question"], questions["answer"], strict=True))

    def woken(question, options, story, facts):
        return [bool(facts) and option == key[question] for option in options]

    def misled(*told):
        return [-right for right in looks_it_up(*told)]

    found = ablate(questions, models=[looks_it_up, woken, misled]).table
    assert list(found["Verdict"]) == ["helps", "no effect", "harms"]
    assert list(found["Facts"]) == [100, 100, 0]


def test_triples_are_rewired_so_that_naming_an_option_is_not_enough():
    words = [f"{a}{b}{c}ug" for a in "bdfgkl" for b in "aeiou" for c in "bdfgklmnprstvz"]
    questions = [{"question": "Which is real?", "options": words[n : n + 2], "answer": "B"} for n in range(0, 280, 2)]
    triples = [(word, "HasA", f"part {n}") for n, word in enumerate(words[1:280:2])]

    def named(question, options, story, facts):
        return [any(option in fact.lower() for fact in facts) for option in options]

    found = ablate(questions, triples, named)
    assert (found.control, found.table["Verdict"][0]) == ("rewired", "no effect") and found.table["Gain"][0] > 30


def test_two_files_become_a_report(cli, files):
    done = cli(*files, "--model", "mine.py:looks_it_up", "--by", "Topic", "-o", "report", "--json")
    [reader] = json.loads(done.out)["readers"]
    answers = animals(40)["answer"]
    guessed = answers == "corn"  # a tie goes by the alphabet
    none, facts = guessed.mean(), (30 + guessed[30:].sum()) / 40
    assert reader["accuracy"] == pytest.approx({"none": none, "facts": facts, "control": none, "oracle": 1})
    assert (reader["verdict"], reader["recall"], reader["gain"]) == ("helps", 0.75, pytest.approx(facts - none))
    assert reader["interval"][0] < reader["gain"] < reader["interval"][1]
    assert "10 of the questions have a gold fact that is not among the facts" in done.err

    written = report("report")
    assert all(text in written["index.html"] for text in [sha256_of(Path("facts.csv")), __version__, "The facts help"])
    assert written["index.html"].count("<article") == 30 - guessed[:30].sum()
    rows = pd.read_json("report/rows.jsonl", lines=True)
    assert len(rows) == 4 * 40 and set(rows["topic"]) == {"land", "sea"}
    by_topic = rows[rows["condition"] == "facts"].groupby("topic")["right"].mean()
    assert list(pd.read_csv("report/by.csv")["Facts"]) == pytest.approx(list(100 * by_topic))
    assert r"looks\_it\_up" in written["table.tex"]


@needs_spacy
@pytest.mark.parametrize("model", ["sliding-window", "as-rte", "lm:toy-t5"])
def test_the_facts_row_is_evaluates_and_the_first_is_that_of_no_facts(files, model):
    rows = ablate("questions.csv", "facts.csv", model).predictions
    for condition, kb in {"facts": "facts.csv", "none": []}.items():
        if kb or model != "as-rte":  # which `evaluate` won't leave with nothing to read
            expected = [[row["prediction"], row["facts"]] for row in evaluate("questions.csv", model, kb)["rows"]]
            assert rows[rows["condition"] == condition][["prediction", "facts"]].to_numpy().tolist() == expected


def test_a_question_borrows_from_another_story():
    rows = [
        {"story": f"Story {n // 4}.", "question": f"Who is {n}?", "options": "a|b", "answer": "a"}
        | {"facts": [f"Tale{n // 4} has line {n}."]}
        for n in range(24)
    ]
    found = ablate(rows, models=lambda *told: [1, 0]).predictions
    borrowed = found[found["condition"] == "control"]["facts"]
    assert all(len(facts) == 1 and f"Tale{n // 4} " not in facts[0] for n, facts in enumerate(borrowed))


@pytest.mark.parametrize("own", [False, True])
def test_names_keep_their_capitals(own):
    fact = "The capital of Zorb is Quill, says NASA."
    row = {"question": "What is the capital of Zorb?", "options": "Ambel|Quill", "facts": [fact] * own}

    def mine(question, options, story, facts):
        return [any(option in fact for fact in facts) for option in options]

    [found] = evaluate([row], mine, [] if own else [fact])["rows"]
    assert (found["prediction"], found["facts"]) == ("Quill", [fact])


def test_bad_input_is_refused_before_any_work(cli, files):
    Path("theirs").mkdir()
    Path("theirs/table.csv").write_text("mine")
    Path("open.csv").write_text("question,options\nWho?,a|b\nWhat?,a|b\n")
    assert cli(*files, "-o", "theirs").refused("table.csv", "kept")
    assert cli(*files, "-o", "facts.csv").refused("needs a folder")
    assert cli(*files, "--by", "colour").refused("'colour'", "'topic'")
    assert cli(*files[:2]).refused("no facts to test")
    assert cli("ablate", "open.csv", *files[2:]).refused("with answers")
    assert cli(*files, "--model", "mine.py:other").refused("mine.py", "other")
    assert cli(*files, "--model", "lost.py:mine").refused("lost.py")


def test_no_other_reader_is_scored_in_the_place_of_the_default(files):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "empty", "KNREADER_CACHE": "empty"}
    for command in ("ablate", "evaluate"):
        assert shell("knreader", command, *files[1:], env=offline).refused("flan-t5")


@needs_spacy
def test_a_fact_strength_chooses_the_small_reader(files):
    assert [one.model for one in ablate("questions.csv", "facts.csv", fact_strength=5).trials] == ["as-rte"]


def test_evaluating_a_language_model_needs_no_torch(files):
    evaluate("questions.csv", "lm:toy-t5", "facts.csv")  # which converts the models
    call = "main(['evaluate', 'questions.csv', '--model', 'lm:toy-t5', '--kb', 'facts.csv'])"
    program = f"import sys; from knreader.cli import main; sys.exit({call} or 'torch' in sys.modules)"
    assert shell(sys.executable, "-c", program).status == 0


@pytest.mark.parametrize("scores", [None, "hen", [1], [1, math.nan], [math.inf, 0], [[1, 2]], {"hen": 1}, ["1", "2"]])
def test_what_a_function_returns_is_checked(scores):
    with pytest.raises(InputError, match="a number for each of the 2 options"):
        ask(None, "Who?", options=["hen", "fox"], model=lambda *told: scores, kb=[])


@pytest.mark.parametrize(
    ("scores", "first"), [([0.3, 0.1], 0.75), ([3e-20, 1e-20], 0.75), ([0, 0], 0.5), ([-1, -1 - math.log(3)], 0.75)]
)
def test_a_function_gets_the_users_own_order_and_gives_probabilities(scores, first):
    def mine(question, options, story, facts):
        assert (question, options, story) == ("Who lays eggs?", ["hen", "fox"], "A hen sat.")
        return scores

    found = ask("A hen sat.", "Who lays eggs?", options=["hen", "fox"], model=mine, kb=["Hens lay eggs."])
    assert found.scores == pytest.approx({"hen": first, "fox": 1 - first}) and found.evidence["model"] == "mine"


class Model(BaseHTTPRequestHandler):
    "A chat model that looks the animal up in its prompt, and otherwise guesses."

    def log_message(self, *arguments):
        pass

    def reply(self, status, value):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def do_GET(self):
        self.reply(200, {"data": [{"id": self.server.holds}]})

    def do_POST(self):
        asked, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        if status := server.trouble(asked):
            error = {"message": f"No, {self.headers['Authorization']}"}
            return None if status == "dead" else self.reply(status, {"error": error})
        server.answered.append(prompt := asked["messages"][0]["content"])
        name = re.search(r"What does a (\w+)", prompt)[1]
        food = re.search(rf"(?i){name} eats (\w+)", prompt)
        letter = re.search(rf"([A-D])\W+{food[1]}", prompt)[1] if food else server.guess
        top = [{"token": f" {one}", "logprob": math.log(0.35 if one == letter else 0.05)} for one in "ABCD"]
        words = [{"token": "Answer", "top_logprobs": []}, {"token": f" {letter}", "top_logprobs": top}]
        choice = {"message": {"content": f"Answer: {letter}"}}
        choice["logprobs"] = {"content": words} if asked.get("logprobs") and server.has_logprobs else None
        self.reply(200, {"choices": [choice]})


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        vars(server).update(answered=[], trouble=lambda asked: None, has_logprobs=True, holds="small", guess="A")
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_server_is_refused_without_an_address(cli, files, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", " ")
    monkeypatch.setattr("openai.OpenAI", None)  # so that nothing could be sent
    assert cli(*files, "--model", "server:small").refused("OPENAI_BASE_URL")


@pytest.mark.parametrize(("kind", "sure"), [("plain", 0.7), ("slow and busy", 0.7), ("silent", 1), ("refusing", 1)])
def test_a_server_answers_with_or_without_log_probabilities(server, kind, sure):
    busy = iter([429, 503, 429])
    troubles = {
        "slow and busy": lambda asked: time.sleep(0.2) or next(busy, None),
        "refusing": lambda asked: 400 if asked.get("logprobs") else None,
    }
    server.trouble, server.has_logprobs = troubles.get(kind, server.trouble), kind != "silent"
    found = ask(None, "What does a wug eat?", options=FOODS, kb=["A wug eats honey."], model="server:small")
    assert (found.answer, found.scores["honey"]) == ("honey", pytest.approx(sure))


@pytest.mark.parametrize("status", [401, 404, 429])
def test_a_servers_error_is_one_line_without_the_key(cli, files, server, status):
    server.trouble = lambda asked: status
    done = cli("evaluate", "questions.csv", "--model", "server:small")
    assert done.refused(str(status)) and KEY not in done.err


def test_no_answer_is_lost_or_asked_for_twice(cli, files, server, monkeypatch):
    command = [*files, "--model", "server:small", "-o"]
    monkeypatch.setattr(outside, "RETRIES", 0)
    server.trouble = lambda asked: "dead" if len(server.answered) >= 13 else None
    assert cli(*command, "resumed").status == 2 and len(server.answered) == 13

    process = subprocess.Popen(["knreader", *command, "resumed"], stderr=subprocess.DEVNULL)
    server.trouble = lambda asked: len(server.answered) >= 55 and (process.kill() or "dead")
    assert process.wait() == -signal.SIGKILL

    server.trouble = lambda asked: None
    assert cli(*command, "resumed").status == 0
    asked = Counter(server.answered)
    assert max(asked.values()) == 1
    assert not any(KEY.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())

    server.answered.clear()
    shutil.rmtree("cache/answers")
    assert cli(*command, "whole", "--workers", 2).status == 0 and Counter(server.answered) == Counter(set(asked))
    assert cli(*command, "again").status == 0 and len(server.answered) == len(asked)
    assert report("resumed") == report("again") == report("whole")


def test_a_reply_that_names_no_option_is_not_kept(server):
    questions = animals(8).rename(columns={"gold fact": "facts"})
    questions.loc[:5, "facts"] = "Iron rusts."
    server.guess = "<think>"
    with pytest.raises(InputError, match=r"is a tie.* 6 of 6 .*<think>"):
        ablate(questions[:6], models="server:small")
    assert any("6 of 8" in note and "<think>" in note for note in ablate(questions, models="server:small").notes)
    server.guess = "A"
    rows = ablate(questions, models="server:small").predictions
    assert set(rows[rows["condition"] == "none"]["prediction"]) == {"corn"}


def test_a_function_travels_to_a_scheduler(files):
    from knreader.study.sweeps import connect

    def mine(question, options, story, facts):
        return [any(question.split()[3] in fact and option in fact for fact in facts) for option in options]

    with connect(None, 1) as client:
        there = ablate("questions.csv", "facts.csv", mine, scheduler=client.scheduler.address)
    assert there.summary() == ablate("questions.csv", "facts.csv", mine).summary()


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and chromedriver")
def test_the_report_reads_on_a_phone_and_in_the_dark():
    from selenium.webdriver import Chrome, ChromeOptions, ChromeService

    nasty = "<script>document.title=1</script> $x$ " + "long" * 30
    questions = animals(20).assign(topic=nasty, story=nasty + pd.Series(range(20)).astype(str))
    questions["question"] += f" {nasty}"
    page = ablate(questions, list(questions["gold fact"]), [looks_it_up, lambda *_: [0, 0, 0, 1]], by="topic").save(
        "report"
    )
    options = ChromeOptions()
    for flag in ["--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND"]:  # so that it can't call home
        options.add_argument(flag)
    options.add_experimental_option("mobileEmulation", {"deviceMetrics": {"width": 360, "height": 700}})
    with Chrome(options, ChromeService(shutil.which("chromedriver"))) as browser:
        dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", dark)
        browser.get(page.resolve().as_uri())
        seen = "[document.documentElement.scrollWidth, getComputedStyle(document.body).color, document.scripts.length]"
        assert browser.execute_script(f"return {seen}") == [360, "rgb(255, 255, 255)", 0]
        assert browser.execute_script("return document.images[0].naturalWidth") > 0
        assert nasty in browser.find_element("css selector", "article").get_attribute("textContent")
