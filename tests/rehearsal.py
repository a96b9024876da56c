"""Rehearse `knreader data download` and `make run` at the official sizes, and print each step's time and memory.

    .venv/bin/python tests/rehearsal.py FOLDER

The archives are made from the stand-in data, kept in FOLDER, and served on loopback. This is a benchmark, so pytest
doesn't run it. It needs 3 GB of disk, Linux, and a quiet machine.
"""

import gzip
import json
import os
import random
import subprocess
import sys
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from knreader.data.books import questions_from_books
from knreader.data.cbt import write_cbt
from knreader.data.sources import DATA_SETS, book_files, fact_source, vector_source
from knreader.data.text import load_vectors
from knreader.knowledge.tables import load_facts

# The sizes of the official files.
QUESTIONS = {"CN": 120_769, "NE": 108_719}
HELD_OUT = {"valid": 2000, "test": 2500}
ROWS, ENGLISH_ROWS = 34_000_000, 3_400_000
WORDS, WIDTH = 400_000, 100


def some(clozes, count):
    "A random choice of questions, in their order."
    clozes = list(clozes)
    return [clozes[n] for n in sorted(random.Random(0).sample(range(len(clozes)), count))]


def write_questions(path):
    with TemporaryDirectory(dir=path.parent) as folder, tarfile.open(path, "w:gz", compresslevel=1) as tar:
        draft = Path(folder, "draft.txt")
        for task, count in QUESTIONS.items():
            names = {"train": ("train", count)} | {split: (f"{split}_{n}ex", n) for split, n in HELD_OUT.items()}
            for split, (name, size) in names.items():
                write_cbt(draft, some(questions_from_books(book_files(split), task, notes=True), size))
                tar.add(draft, f"CBTest/data/cbtest_{task}_{name}.txt")
        for split in HELD_OUT:
            draft.write_bytes(gzip.decompress(book_files(split)[0].read_bytes()))
            tar.add(draft, f"CBTest/data/cbt_{split}.txt")


def dump_row(fact, language, dataset):
    start, end = (f"/c/{language}/{node.replace(' ', '_')}" for node in (fact.subject, fact.object))
    source = {"contributor": f"/s/resource/{dataset}", "process": "/s/process/wikiparsec/2"}
    details = json.dumps({"dataset": f"/d/{dataset}", "license": "cc:by-sa/4.0", "sources": [source], "weight": 1.0})
    return f"/a/[/r/{fact.relation}/,{start}/,{end}/]\t/r/{fact.relation}\t{start}\t{end}\t{details}\n"


def write_dump(path):
    "The stand-in facts, and then rows that a reader has to pass over. A gzip file may repeat a compressed block."
    table = load_facts(fact_source("stand-in").paths[0])
    facts = [table[row] for row in range(len(table))]
    kept = (dump_row(fact, "en", "wordnet/3.1" if fact.wordnet else "conceptnet/4/en") for fact in facts)
    block = 100_000
    with path.open("wb") as file:
        file.write(gzip.compress("".join(kept).encode(), 6))
        for language, rows in {"en": ENGLISH_ROWS - len(facts), "fr": ROWS - ENGLISH_ROWS}.items():
            others = "".join(dump_row(fact, language, f"wiktionary/{language}") for fact in facts[:block])
            file.writelines([gzip.compress(others.encode(), 6)] * round(rows / block))


def write_vectors(path):
    "The stand-in vectors with random numbers for their missing half, and then words that no book has."
    known = load_vectors(vector_source("stand-in").paths[0])
    matrix = np.random.default_rng(0).normal(0, 0.3, (len(known.words), WIDTH))
    matrix[:, : known.matrix.shape[1]] = known.matrix
    numbers = [" ".join(f"{value:.5f}" for value in row) for row in matrix.tolist()]
    words = known.words + [f"word{n}" for n in range(WORDS - len(known.words))]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("glove.6B.100d.txt", "".join(map("{} {}\n".format, words, cycle(numbers))))


WRITERS = {"cbt": write_questions, "conceptnet": write_dump, "glove": write_vectors}

DOWNLOAD = """
import sys, hashlib, pathlib
from knreader.data.download import download
from knreader.data.sources import DATA_SETS
for name in ("cbt", "conceptnet", "glove"):
    path = pathlib.Path(sys.argv[2], DATA_SETS[name].file)
    url, sha256 = f"http://127.0.0.1:{sys.argv[1]}/{path.name}", hashlib.file_digest(path.open("rb"), "sha256")
    DATA_SETS[name] = DATA_SETS[name]._replace(url=url, sha256=sha256.hexdigest(), mirrors=())
    download(name)
"""
PREPARING = {
    "Read the CN questions": "from knreader.data.books import load_questions as load\n"
    "for split in ('train', 'valid', 'test'): load('CN', split, 'official', reach=4)",
    "Read the vectors": "from knreader.data import sources, text\n"
    "text.load_vectors(sources.vector_source('official').paths[0])",
    "Read the dump": "from knreader.data import sources\nfrom knreader.knowledge import tables\n"
    "tables.load_facts(sources.fact_source('official').paths[0], whole=False)",
    "Retrieve 100 facts": "from knreader.cloze import dataset, prepare\n"
    "prepare.prepare(dataset.configure('cpu', facts=100, data='official'))",
}
NAMES = "from knreader.data.books import load_questions\nload_questions('NE', 'train', 'official', reach=4)"


def measure(step, command, folder):
    "Run one step in a process of its own. Its memory is that of its largest process."
    places = {"KNREADER_DATA": str(folder / "data"), "KNREADER_CACHE": str(folder / "cache"), "no_proxy": "127.0.0.1"}
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, *command], cwd=folder, env=os.environ | places, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This step failed: {step}")
    print(f"| {step} | {time.monotonic() - started:.0f} | {usage.ru_maxrss / 2**20:.1f} |", flush=True)


def rehearse(served, folder):
    print("| Step | Seconds | GB |\n|---|---|---|")
    handler = partial(SimpleHTTPRequestHandler, directory=served)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        measure("Fetch, check and unpack", ["-c", DOWNLOAD, str(server.server_port), str(served)], folder)
        server.shutdown()
    for step, code in PREPARING.items():
        measure(step, ["-c", code], folder)
    notebook = Path(__file__).resolve().parents[1] / "nbs" / "exp_facts.ipynb"
    training = ["-m", "papermill", str(notebook), "facts.ipynb", "-p", "facts", "100", "-p", "data", "official"]
    measure("Train and score both readers", training, folder)
    measure("Read the NE training questions", ["-c", NAMES], folder)


if __name__ == "__main__":
    served = Path(sys.argv[1]).resolve()
    served.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(1) as pool:  # a step would inherit this process's peak of memory
        for name, write in WRITERS.items():
            if not (path := served / DATA_SETS[name].file).exists():
                pool.submit(write, draft := path.with_name("draft")).result()
                draft.rename(path)
    with TemporaryDirectory(dir=served) as folder:
        rehearse(served, Path(folder))
