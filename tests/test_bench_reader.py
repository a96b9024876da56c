"""`bench --reader` is fair to lm-evaluation-harness, and says so when that is not installed."""

import sys

import pytest
import torch

from knreader.benchmark import harness_scores
from knreader.core.hub import load_model, toy_model


def test_with_no_harness_it_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert cli("bench", "--reader").refused('pip install "lm_eval[hf]"')


def test_the_harness_scores_a_model_with_its_own_output_weights(tmp_path):
    pytest.importorskip("lm_eval")
    tokenizer, model = toy_model("instructions")
    model.lm_head.weight = torch.nn.Parameter(model.shared.weight.flip(0))  # apart from the input's, as in Flan-T5
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    _, model = load_model(str(tmp_path), "instructions", torch.device("cpu"))
    assert not torch.equal(model.lm_head.weight, model.shared.weight)

    asked = [("Who?", ["(A", "(B"]), ("Which of the three?", ["(A", "(B", "(C"])]
    for (prompt, endings), scores in zip(asked, harness_scores(str(tmp_path), asked), strict=True):
        labels = tokenizer(endings, add_special_tokens=False, return_tensors="pt").input_ids
        losses = [model(**tokenizer(prompt, return_tensors="pt"), labels=one[None]).loss.item() for one in labels]
        assert scores == pytest.approx([-2 * loss for loss in losses], abs=1e-3)  # a loss is the mean of two tokens
