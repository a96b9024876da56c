"""From the official archives to a trained reader. The archives are tiny imitations, served on loopback."""

import gzip
import hashlib
import io
import json
import tarfile
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from knreader.data.cbt import write_cbt
from knreader.data.download import ARCHIVES
from knreader.data.sources import SAMPLE, book_files
from knreader.data.splits import questions_from_books


def imitate_cbt(path):
    with tarfile.open(path, "w:gz") as tar:
        for split, size in {"train": "", "valid": "_2000ex", "test": "_2500ex"}.items():
            write_cbt(draft := path.with_name("draft"), questions_from_books(sorted((SAMPLE / split).iterdir()), "CN"))
            for task in ("CN", "NE", "V"):
                tar.add(draft, f"CBTest/data/cbtest_{task}_{split}{size}.txt")
        tar.addfile(tarfile.TarInfo("../../LICENSE.txt"), io.BytesIO())


def imitate_conceptnet(path):
    edges = [("en/key/n", "en/open_door"), ("fr/clef", "en/key"), ("en/well", "en/water")]
    lines = (f'/a/[{s},{o}]\t/r/UsedFor\t/c/{s}\t/c/{o}\t{{"dataset": "/d/conceptnet/4/en"}}\n' for s, o in edges)
    path.write_bytes(gzip.compress("".join(lines).encode()))


def imitate_glove(path):
    with zipfile.ZipFile(path, "w") as archive:
        for width in (50, 100):
            archive.writestr(f"glove.6B.{width}d.txt", "".join(f"{w}{' 0.1' * width}\n" for w in ("the", "fox")))


IMITATIONS = {"cbt": imitate_cbt, "conceptnet": imitate_conceptnet, "glove": imitate_glove}


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def served(isolated, tmp_path, monkeypatch):
    (folder := tmp_path / "served").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        for name in ARCHIVES.keys() - IMITATIONS:  # so that nothing is fetched from its real address
            monkeypatch.delitem(ARCHIVES, name)
        for name, archive in ARCHIVES.items():
            path = folder / archive.url.rpartition("/")[2]
            IMITATIONS[name](path)
            url, digest = f"http://127.0.0.1:{server.server_port}/{path.name}", hashlib.sha256(path.read_bytes())
            monkeypatch.setitem(ARCHIVES, name, replace(archive, url=url, sha256=digest.hexdigest()))
        yield folder
        server.shutdown()


def kinds(cli):
    parts = json.loads(cli("data", "status", "--json").out)["parts"]
    return {part["kind"] for name, part in parts.items() if name.split()[0] in ("CN", "NE", "facts", "vectors")}


def test_the_official_files_are_used_with_no_other_change(cli):
    assert kinds(cli) == {"missing"}
    assert cli("data", "download").status == 0 and kinds(cli) == {"official"}
    assert Path("data/cbt/LICENSE.txt").exists() and not list(Path("data").rglob("*_V_*"))
    assert "Downloading" not in cli("data", "download").err
    assert cli("data", "prepare").status == 0
    record = json.loads(cli("train", "--preset", "smoke", "--json").out)
    assert set(record["data"]["kinds"].values()) == {"official"} and len(record["data"]["kinds"]) == 5


def test_every_book_counts_once_however_it_is_named():
    (books := Path("data/books/train")).mkdir(parents=True)
    for name in ("a.txt", "a.txt.gz", "b.TXT", "c.txt.gz", ".d.txt"):
        (books / name).touch()
    assert [path.name for path in book_files("train")] == ["a.txt", "b.TXT", "c.txt.gz"]


def test_a_bad_download_leaves_nothing(cli, served):
    (served / "glove.6B.zip").write_text("Not found")
    (served / "cbt.tar.gz").unlink()
    for name, cause in {"glove": "digest", "cbt": "can't be fetched"}.items():
        status, _, err = cli("data", "download", name)
        assert status == 2 and cause in err.splitlines()[-1]
    assert not [path for path in Path("data").rglob("*") if path.is_file()]


def test_a_corrupt_cache_is_rebuilt(cli):
    cli("data", "download")
    before = cli("data", "prepare", "--json").out
    cached = {path: path.read_bytes() for path in Path("cache").rglob("*.safetensors")}
    for n, (path, content) in enumerate(cached.items()):
        path.write_bytes(content[: len(content) // 2] if n % 2 else content[:-1] + bytes([content[-1] ^ 1]))
    after = cli("data", "prepare", "--json")
    assert after.out == before and "rebuilding" in after.err
    assert {path: path.read_bytes() for path in cached} == cached


@pytest.mark.parametrize("pattern", ["cbtest_CN_train.txt", "conceptnet-*.gz", "glove.*.txt"])
def test_a_cut_off_file_is_named(cli, pattern):
    cli("data", "download")
    [path] = Path("data").rglob(pattern)
    path.write_bytes(path.read_bytes()[:-40])
    status, _, err = cli("train", "--preset", "smoke")
    assert status == 2 and path.name in err.splitlines()[-1] and "cut off" in err
