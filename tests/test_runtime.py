"""Converting and running a model, with toys and a hub that is a mock."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from conftest import shell
from ctranslate2 import Translator
from safetensors.torch import load_file, save_file

from knreader.core import runtime
from knreader.core.hub import Unavailable, load_model
from knreader.core.runtime import converted, is_encoder_decoder, revision_of, running

COMMIT = "c0ffee" * 6 + "abcd"


@pytest.fixture(autouse=True)
def own_models(isolated):
    Path("cache/models").unlink()


@pytest.fixture
def hub(monkeypatch):
    "A hub whose every model is a tiny T5 that, like Flan-T5, has output weights of its own."
    runtime._save_toy("toy-t5", folder := str(Path(COMMIT).resolve()))
    weights, config = load_file(Path(folder, "model.safetensors")), Path(folder, "config.json")
    weights["lm_head.weight"] = torch.randn(384, 16, generator=torch.Generator().manual_seed(0))
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download := Mock(return_value=folder))
    return download


def test_a_model_is_converted_once_and_whole_and_then_needs_no_heavy_library(hub, monkeypatch):
    model, folder = running("someone/t5"), converted("someone/t5")
    assert hub.call_count == 1 and running("someone/t5") is model and revision_of("someone/t5") == COMMIT
    assert not {"</s>", "<extra_id_0>", "<pad>"} & set(model.tokens("The end.</s> <extra_id_0><pad>"))

    source, target = model.tokens("Who lays eggs?"), model.tokens("Hens")
    asked, said = (torch.tensor([list(map(model.tokenizer.token_to_id, one))]) for one in (source, [*target, "</s>"]))
    original = load_model(COMMIT, "instructions", torch.device("cpu")).model
    assert not torch.equal(original.lm_head.weight, original.shared.weight)
    expected = original(asked, labels=said).logits[0].log_softmax(1)[range(len(said[0])), said[0]].detach()
    [scored] = Translator(str(folder), compute_type="float32").score_batch([source], [target])
    assert np.allclose(scored.log_probs, expected, atol=0.2)

    program = "import sys; from knreader.core.runtime import *; running(n := 'someone/t5');"
    program += "print(is_encoder_decoder(n), *{'torch', 'transformers', 'huggingface_hub'} & set(sys.modules))"
    assert shell(sys.executable, "-c", program) == (0, "True\n", "")

    monkeypatch.setattr(runtime, "_make_copy", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    weights = (folder / "model.bin").read_bytes()
    os.utime(folder / "model.bin", (0, 0))
    assert converted("someone/t5") == folder
    shutil.copytree(folder, "whole")
    harms = [("model.bin", weights[:-1] + bytes([weights[-1] ^ 1])), ("tokenizer.json", b""), ("card.json", b"{")]
    for file, content in harms:
        shutil.copytree("whole", folder, dirs_exist_ok=True)
        (folder / file).write_bytes(content)
        with pytest.raises(Unavailable, match="No space left"):
            converted("someone/t5")
        assert not folder.exists()


def test_a_folder_goes_by_its_files(hub):
    place, revision = runtime._place(COMMIT), revision_of(COMMIT)
    assert is_encoder_decoder(COMMIT) and revision_of(shutil.copytree(COMMIT, "copy")) == revision
    Path(COMMIT, "model.safetensors").write_bytes(b"cut off")
    assert runtime._place(COMMIT) != place and revision_of(COMMIT) != revision
    with pytest.raises(Unavailable, match="can't be converted"):
        converted(COMMIT)

    Path(COMMIT, "model.safetensors").rename(Path(COMMIT, "pytorch_model.bin"))
    for name in (COMMIT, "someone/t5"):
        with pytest.raises(Unavailable, match="no safetensors"):
            converted(name)


@pytest.mark.parametrize("use", [running, is_encoder_decoder, revision_of, lambda n: load_model(n, "language", "cpu")])
def test_a_model_that_cannot_be_downloaded_is_unavailable(use, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=OSError("no network\nTry again")))
    with pytest.raises(Unavailable, match=r"^someone/absent: .* no network$"):
        use("someone/absent")
