"""The GPU path: on a card if there is one, and on tensors with no values in any case."""

from itertools import product
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from knreader.benchmark import synthetic
from knreader.cloze.batches import training_batcher
from knreader.cloze.dataset import Vocabulary, configure
from knreader.cloze.training import Learner, new_reader
from knreader.core.files import InputError
from knreader.core.settings import pick_device
from knreader.kernels.attention import matmul
from knreader.study.pack import checks_for

CUDA, META = torch.device("cuda"), torch.device("meta")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
@pytest.mark.parametrize("check", checks_for(CUDA))
def test_on_cuda(check):
    check(CUDA)


CU126, CU130 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


def pretend(monkeypatch, built, card):
    "A CUDA build of torch, and the card that it finds or the error that it raises."
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: isinstance(card, tuple))
    error = None if isinstance(card, tuple) else RuntimeError(card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", Mock(return_value=card, side_effect=error))


@pytest.mark.parametrize(
    ("built", "card", "remedy"),
    [
        (CU130, (7, 0), "+cu126"),
        (CU126, (12, 0), "+cu130"),
        (CU130, "The NVIDIA driver on your system is too old (found version 12040).", "+cu126"),
        (CU130, "The NVIDIA driver on your system is too old (found version 11080).", "update it."),
    ],
)
def test_a_wheel_that_does_not_fit_is_named(built, card, remedy, monkeypatch, capsys):
    pretend(monkeypatch, built, card)
    assert pick_device("cpu").type == "cpu" and not capsys.readouterr().err
    with pytest.raises(InputError) as refusal:
        pick_device("cuda")
    assert pick_device("auto").type == "cpu" and remedy in f"{refusal.value}." and remedy in capsys.readouterr().err


@pytest.mark.parametrize(("card", "device"), [((8, 9), "cuda"), ((13, 0), "cuda"), ("Found no NVIDIA driver", "cpu")])
def test_a_wheel_that_fits_or_no_gpu_draws_no_message(card, device, monkeypatch, capsys):
    pretend(monkeypatch, CU130, card)
    assert pick_device().type == device and not capsys.readouterr().err


class Strays(TorchDispatchMode):
    "Collects the operations that mix devices, which CUDA would refuse or wait for, and those that need Triton."

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if len({x.device for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.dim()}) > 1:
            self.found.add(str(func))
        if func is torch.ops.aten.bmm.default and args[0].shape[2] == 1:
            self.found.add(f"an outer product of {args[0].shape} and {args[1].shape}")
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("sizes", list(product([1, 3], repeat=3)))
def test_no_shape_of_matmul_needs_triton(sizes):
    m, k, n = sizes
    left, right = (torch.empty(2, *shape, device=META, requires_grad=True) for shape in [(m, k), (k, n)])
    with Strays() as ours:
        (result := matmul(left, right)).sum().backward()
    with Strays() as usual:
        (left @ right).sum().backward()
    assert result.shape == (2, m, n) and not ours.found and bool(usual.found) == (1 in sizes)


ADDED = {"matching": "features", "rereading": "gated", "mixing": "learned"}
CONTROLS = {"pooling": "normalised-story", "weighting": "learned"}


@pytest.mark.parametrize(("dropout_per", "fast"), [("token", True), ("word", True), ("word", False)])
@pytest.mark.parametrize(
    ("model", "added"),
    [*product(["knreader", "as-reader"], [{}, ADDED, {"pooling": "normalised"}]), ("as-reader", CONTROLS)],
)
def test_a_step_stays_on_its_device_and_reads_nothing_back(model, dropout_per, fast, added, monkeypatch):
    "Meta tensors hold no values, so any read of one on the host raises an error."

    def packed_gru(self, packed, initial):  # torch's own has no meta version
        assert packed.batch_sizes.device.type == "cpu" and packed.batch_sizes.sum() == len(packed.data)
        states = torch.cat([packed.data @ self.weight_ih_l0.T[:, : self.hidden_size]] * 2, 1)
        return packed._replace(data=states if initial is None else states + initial.sum(1).flatten()), None

    monkeypatch.setattr(torch.nn.GRU, "forward", packed_gru)
    monkeypatch.setattr("knreader.cloze.fast.FastASReader.has_own_steps", lambda self: not fast)
    split = synthetic(4)
    vocabulary = Vocabulary(split.questions.words)
    config = configure("smoke", model=model, dropout_per=dropout_per, precision="fp32", **added)
    learner = Learner(reader := new_reader(config, len(vocabulary)), config, META)
    learner.optimizer = torch.optim.Adam(reader.parameters(), foreach=True)  # nor has the fused one
    with Strays() as strays:
        loss = learner.step(training_batcher(config, split, vocabulary, META)(np.arange(4)))
    assert not strays.found and reader.embedding.grad.device == loss.device == META
