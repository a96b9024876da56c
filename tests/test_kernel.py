"""Every path of the BiGRU against `nn.GRU`, and how the native one gets built."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import shell
from hypothesis import example, given
from hypothesis import strategies as st
from torch.testing import assert_close

from knreader.kernels.bigru import BiGRU, Layout, has_kernel, run_cudnn, without_kernel

needs_compiler = pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "c++")), reason="needs a C++ compiler")
MANY = [3, 9, 12] * 50  # more sequences than a tile has rows, and more tokens than a block


@pytest.mark.parametrize(
    "path", [pytest.param(path, marks=needs_compiler) for path in ("fp32", "bf16")] + ["pure torch", "as for cuDNN"]
)
@given(
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=20),
    width=st.sampled_from([1, 6, 34]),
    hidden=st.sampled_from([1, 5, 16, 70]),
    started=st.booleans(),
    distinct=st.sampled_from([9, 2000]),  # input vectors: fewer than there are tokens, or more
    threads=st.integers(1, 3),
    rng=st.integers(0, 99).map(np.random.default_rng),
)
@example(lengths=MANY, width=6, hidden=16, started=False, distinct=2000, threads=2, rng=np.random.default_rng(0))
@example(lengths=MANY, width=6, hidden=16, started=True, distinct=500, threads=1, rng=np.random.default_rng(0))
def test_outputs_and_gradients_equal_nn_gru(path, lengths, width, hidden, started, distinct, threads, rng):
    torch.manual_seed(0)
    bigru, lengths = BiGRU(width, hidden), np.array(lengths)
    bigru.gru.reset_parameters()  # so that the biases are not zero
    bigru.products = torch.bfloat16 if path == "bf16" else torch.float32
    vectors = torch.randn(distinct, width, requires_grad=True)
    rows = torch.tensor(rng.integers(distinct, size=lengths.sum()))
    initial = torch.randn(len(lengths), 2 * hidden, requires_grad=True) if started else None
    sequence = rng.integers(len(lengths), size=max(25, 3 * len(lengths)))
    layout = Layout.at(lengths, sequence, rng.integers(lengths[sequence]))

    each = [
        bigru.gru(vectors[part], initial[n].view(2, hidden) if started else None)[0]
        for n, part in enumerate(rows.split(lengths.tolist()))
    ]
    expected = torch.stack([each[n][at] for n, at in zip(sequence, layout.forward, strict=True)])
    inputs, gradient = [vectors, *bigru.parameters(), *([initial] if started else [])], torch.randn_like(expected)
    run = partial(run_cudnn, bigru.gru) if path == "as for cuDNN" else bigru
    before = torch.get_num_threads()
    assert path not in ("fp32", "bf16") or has_kernel()
    torch.set_num_threads(threads)
    try:
        with without_kernel(path == "pure torch"):
            found = run(vectors, rows=rows, layout=layout, initial=initial)
        ours = found, *torch.autograd.grad(found, inputs, gradient)
    finally:
        torch.set_num_threads(before)
    for one, other in zip(ours, (expected, *torch.autograd.grad(expected, inputs, gradient)), strict=True):
        tolerance = (0.03 if path == "bf16" else 1e-4) * max(1, other.abs().max().item())
        assert_close(one, other, atol=tolerance, rtol=0)


USE_TWICE = """
import numpy as np, torch
from knreader.kernels.bigru import BiGRU, Layout, has_kernel
bigru, vectors = BiGRU(2, 3), torch.randn(4, 2)
for _ in range(2):
    found = bigru(vectors, Layout.everywhere(np.array([4])))
    torch.testing.assert_close(found, bigru.gru(vectors)[0])
print(has_kernel())
"""


def test_with_no_compiler_it_falls_back_and_says_so_once(monkeypatch):
    monkeypatch.setenv("KNREADER_CACHE", "empty")
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, out, err = shell(sys.executable, "-c", USE_TWICE)
    assert (status, out, err.count("\n")) == (0, "False\n", 1) and "pure-torch" in err


@needs_compiler
def test_two_processes_rebuild_a_damaged_kernel_once(monkeypatch):
    for library in Path("cache/kernels").glob("*.so"):
        library.write_bytes(library.read_bytes()[:999])
    counting = Path("counting.sh").resolve()
    counting.write_text(f'echo once >> calls.txt; exec {os.environ.get("CXX", "c++")} "$@"')
    monkeypatch.setenv("CXX", f"sh '{counting}'")
    both = [subprocess.Popen([sys.executable, "-c", USE_TWICE], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [process.communicate(timeout=600)[0] for process in both] == ["True\n"] * 2
    assert Path("calls.txt").read_text() == "once\n"
