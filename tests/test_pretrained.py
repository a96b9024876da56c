"""`lm` and `pretrained` from the command line: with toy models, and with the real ones on request."""

import json
import os
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from conftest import ROOT, needs_spacy
from scipy.special import logit, softmax

from knreader.ask import ask
from knreader.core.files import InputError
from knreader.core.hub import REVISIONS, load_model
from knreader.core.readers import load_reader
from knreader.data.question_files import read_questions
from knreader.data.sources import SAMPLE
from knreader.data.text import tokenize
from knreader.experiments.pretrained import ALL_THREE
from knreader.pretrained.language import LANGUAGE_MODEL
from knreader.study.results import load_results

STORY = "A fox came to the barn, where a hen slept. The dog woke, and chased the fox."
QUESTION, CANDIDATES = "The ___ laid an egg.", "fox,hen,dog"
CHOICE, OPTIONS = "Who chased the fox?", ["The hen", "The dog", "A cat"]
downloads = pytest.mark.skipif(not os.environ.get("KNREADER_TEST_DOWNLOADS"), reason="needs KNREADER_TEST_DOWNLOADS=1")


def test_a_language_model_shows_what_its_facts_changed(cli):
    Path("facts.csv").write_text("hen,CapableOf,lay eggs\nowl,AtLocation,oak\n")
    bare, told = (ask(STORY, QUESTION, CANDIDATES, model="lm:toy", kb=kb) for kb in (None, "facts.csv"))
    assert [fact["subject"] for fact in told.evidence["facts"]] == ["hen"] and "lay eggs" in str(told)
    change = bare.scores[told.answer] - told.scores[told.answer]
    assert change and told.evidence["no_facts"] == {"answer": bare.answer, "change": pytest.approx(change)}
    assert ask(STORY.upper(), QUESTION, "dog,hen,fox", model="lm:toy").scores == bare.scores

    Path("one.txt").write_text(f"1 {' '.join(tokenize(STORY))}\n2 The XXXXX laid an egg .\then\t\tdog|fox|hen\n")
    assert json.loads(cli("evaluate", "one.txt", "--model", "lm:toy", "--json").out)["predictions"] == [bare.answer]


@needs_spacy
def test_a_tuned_cross_encoder_is_used_by_its_folder(cli):
    record = json.loads(cli("train", "--model", "pretrained", "--json").out)
    folder, valid = f"runs/{record['name']}", SAMPLE / "choice" / "sample.dev.tsv"
    found = json.loads(cli("evaluate", valid, "--model", folder, "--json").out)
    assert record["config"]["encoder"] == "toy" and found["accuracy"] == record["scores"]["valid"]["accuracy"]

    small, both = (ask(STORY, CHOICE, options=OPTIONS, model=model) for model in ("as-rte", folder))
    odds = logit([one["entailed"] for one in both.evidence["statements"]])
    whole = [one["whole_story"] for one in both.evidence["statements"]]
    product = softmax(odds + np.log(list(small.scores.values())) + np.log(whole))
    assert list(both.scores.values()) == pytest.approx(product, abs=1e-5) and "whole story" in str(both)
    assert "chased" in both.evidence["statements"][1]["premise"] and "The cross-encoder" in str(both)


@pytest.mark.parametrize("name", REVISIONS)
def test_a_hub_model_is_asked_for_at_its_pinned_revision(name):
    with (
        patch("huggingface_hub.try_to_load_from_cache", return_value=None),
        patch("huggingface_hub.snapshot_download") as download,
        patch("transformers.AutoModel.from_pretrained") as model,
        patch("transformers.AutoTokenizer.from_pretrained") as tokenizer,
    ):
        load_model(name, "embedding", torch.device("cpu"))
    assert {call.call_args.kwargs["revision"] for call in (download, model, tokenizer)} == {REVISIONS[name]}


@pytest.mark.parametrize("name", ["someone/model", "folder"])
def test_a_model_with_only_bin_weights_is_refused_and_nobody_is_asked_to_convert_it(name, monkeypatch):
    toy = load_model("toy", "language", torch.device("cpu")).model
    toy.config.save_pretrained("folder")
    torch.save(toy.state_dict(), "folder/pytorch_model.bin")

    def from_the_folder(path_or_repo_id, filenames, **options):
        return [str(path) for file in filenames if (path := Path("folder", file)).exists()] or None

    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr("socket.getaddrinfo", Mock(side_effect=OSError("no network")))
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(return_value="folder"))
    monkeypatch.setattr("transformers.utils.hub.cached_files", from_the_folder)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", convert := Mock(return_value=[None] * 3))
    with pytest.raises(InputError, match="no safetensors weights"):
        load_model(name, "language", torch.device("cpu"))
    assert not convert.called


def test_hub_models_are_loaded_in_one_place():
    loaders = [path.name for path in (ROOT / "knreader").rglob("*.py") if "from_pretrained" in path.read_text("utf-8")]
    assert loaders == ["hub.py"]


@downloads
def test_gpt2_scores_candidates_as_its_own_loss_does():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = (kind.from_pretrained(LANGUAGE_MODEL) for kind in (AutoTokenizer, AutoModelForCausalLM))
    words, logs = CANDIDATES.split(","), []
    for word in words:
        tokens = tokenizer(f"{STORY} The {word} barked.", return_tensors="pt").input_ids
        logs.append(-model(tokens, labels=tokens).loss.item() * (tokens.shape[1] - 1))
    found = ask(STORY, "The ___ barked.", CANDIDATES, model="lm")
    assert [found.scores[word] for word in words] == pytest.approx(softmax(logs), abs=1e-3)


@downloads
@needs_spacy
def test_the_shipped_pretrained_reader_is_the_published_run(real_data):
    questions = read_questions(real_data("mc160.dev.tsv"))[:24]  # each takes a second or two
    predictions = load_reader("pretrained", "choice", torch.device("cpu")).predict(questions)
    [scores] = load_results(ROOT / "results", "cpu", "mctest").scores(ALL_THREE, "valid").values()
    right = [one.option == asked.answer for one, asked in zip(predictions, questions, strict=True)]
    assert right == (scores.right["full"][:24] == 1).tolist()
