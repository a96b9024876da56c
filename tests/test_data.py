"""From the official archives to a trained reader. The archives are tiny imitations, served on loopback."""

import gzip
import hashlib
import io
import json
import shutil
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock, patch

import pytest

from knreader.cloze.dataset import configure
from knreader.cloze.prepare import provenance
from knreader.core.cache import digest
from knreader.core.files import InputError
from knreader.data import sources
from knreader.data.books import questions_from_books
from knreader.data.cbt import read_cbt, write_cbt
from knreader.data.sources import DATA_SETS, SAMPLE, book_files, vector_source
from knreader.study.runs import possible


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

    def do_GET(self):
        "Fail as the next word of the file NAME.fails says, if there is one."
        plan = Path(self.translate_path(self.path) + ".fails")
        failure, *later = plan.read_text().split() or [""] if plan.exists() else [""]
        plan.write_text(" ".join(later))
        if failure == "drop":
            self.send_response(200)
            self.send_header("Content-Length", "1000")
            self.end_headers()
        elif failure:
            self.send_error(int(failure))
        else:
            super().do_GET()


def copy_at(url, path):
    return url, hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture(autouse=True)
def served(isolated, tmp_path, monkeypatch):
    (folder := tmp_path / "served").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time", Mock())  # no pause between tries
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        imitated = {}
        for name, imitate in IMITATIONS.items():
            imitate(path := folder / DATA_SETS[name].file)
            url, sha256 = copy_at(f"http://127.0.0.1:{server.server_port}/{path.name}", path)
            imitated[name] = DATA_SETS[name]._replace(url=url, sha256=sha256, mirrors=())
        with patch.dict(DATA_SETS, imitated, clear=True):  # so that nothing is fetched from its real address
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


def test_a_failure_that_may_pass_is_tried_again(cli, served):
    (served / "glove.6B.zip.fails").write_text("503 drop")
    done = cli("data", "download", "glove")
    assert done.status == 0 and not (served / "glove.6B.zip.fails").read_text()
    assert Path("data/glove/glove.6B.100d.txt").exists()


def test_a_missing_set_does_not_stop_the_others_and_is_named_at_the_end(cli, served):
    (served / "cbt.tar.gz.fails").write_text("503 503 503")
    status, _, err = cli("data", "download", "glove", "conceptnet", "cbt")
    first, *_, last = err.splitlines()
    assert status == 2 and first == "To fetch: cbt, conceptnet, glove; about 1.5 GB in all."
    url = DATA_SETS["cbt"].url
    assert all(words in last for words in ["missing: cbt", url, "by hand", str(Path("data").resolve())])
    assert "glove" not in last and Path("data/glove/glove.6B.100d.txt").exists()
    again = cli("data", "download")
    assert again.status == 0 and again.err.count("Downloading") == 1 and kinds(cli) == {"official"}


@pytest.mark.parametrize("fails", ["404 404 404", "503 drop 503"])
def test_a_mirror_has_a_digest_of_its_own(cli, served, fails):
    with zipfile.ZipFile(mirrored := served / "mirrored.zip", "w") as archive:
        archive.writestr("glove.6B.100d.txt", "mirrored 0.5\n")
    glove = DATA_SETS["glove"]
    url, sha256 = copy_at(glove.url.replace("glove.6B", "mirrored"), mirrored)
    shutil.copy(mirrored, served / "altered.zip")  # which fails the publisher's digest
    DATA_SETS["glove"] = glove._replace(mirrors=((url.replace("mirrored", "altered"), ""), (url, sha256)))
    (served / "glove.6B.zip.fails").write_text(fails)
    done = cli("data", "download", "glove")
    assert done.status == 0 and "altered.zip does not match its digest" in done.err
    assert Path("data/glove/glove.6B.100d.txt").read_text() == "mirrored 0.5\n"


def test_archives_fetched_by_hand_are_used_where_they_lie(cli, served):
    (folder := Path("data/my downloads")).mkdir()
    for path in list(served.iterdir()):
        path.rename(folder / path.name.replace("cbt.tar.gz", "CBTest.tgz"))
    before = sorted(Path("data").rglob("*"))
    assert kinds(cli) == {"official"} and "glove.6B.100d.txt" in cli("data", "status").out
    assert cli("data", "download")[::2] == (0, "")
    record = json.loads(cli("train", "--preset", "smoke", "--budget", 32, "--json").out)
    assert record["data"]["kind"] == "official" and sorted(Path("data").rglob("*")) == before


@pytest.mark.parametrize("end", [b"", b"another digest"])
def test_an_archive_in_the_sets_own_folder_is_used_and_kept(cli, served, end):
    (path := Path("data/glove/glove.6B.zip")).parent.mkdir()
    path.write_bytes(content := (served / path.name).read_bytes() + end)
    done = cli("data", "download", "glove")
    assert done.status == 0 and "To fetch" not in done.err and ("published digest" in done.err) == bool(end)
    assert path.read_bytes() == content


def test_an_archive_with_part_of_a_set_is_kept_and_the_set_is_fetched(cli):
    (path := Path("data/cbt/cbt.tar.gz")).parent.mkdir()
    with tarfile.open(path, "w:gz") as tar:
        tar.addfile(tarfile.TarInfo("LICENSE.txt"), io.BytesIO())
    content = path.read_bytes()
    assert cli("data", "download").status == 0 and kinds(cli) == {"official"}
    assert path.read_bytes() == content and list(Path("data").rglob("*.tar.gz")) == [path]


def test_an_interrupted_unpacking_goes_on_with_no_new_download(cli, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(sources, "write_text", Mock(side_effect=InputError("the disk is full")))
        assert cli("data", "download", "glove").status == 2
    done = cli("data", "download", "glove")
    assert done.status == 0 and "Downloading" not in done.err
    assert sorted(path.name for path in Path("data/glove").iterdir()) == ["downloaded.txt", "glove.6B.100d.txt"]


def test_a_download_clears_what_a_killed_one_left_and_is_as_readable_as_any_file(cli):
    (left := Path("data/conceptnet/.unfinished/tmp1234")).parent.mkdir(parents=True)
    left.touch()
    usual = left.stat().st_mode
    assert cli("data", "download", "conceptnet").status == 0
    kept = {path.name: path.stat().st_mode for path in Path("data/conceptnet").iterdir()}
    assert kept == {"downloaded.txt": usual, DATA_SETS["conceptnet"].file: usual}


def test_a_folder_that_cannot_be_written_is_named(cli):
    Path("data/glove").touch()
    status, _, err = cli("data", "download", "glove")
    assert status == 2 and "can't be written" in err.splitlines()[-1]


def test_a_cut_off_dump_that_was_fetched_by_hand_is_named_with_a_remedy(cli, served):
    name = DATA_SETS["conceptnet"].file
    Path("data", name).write_bytes((served / name).read_bytes()[:-40])
    err = cli("data", "download", "conceptnet").err
    assert f"{name} does not match the published digest" in err and "delete it" in err


def test_a_damaged_copy_in_the_cache_is_unpacked_again(cli, served):
    (served / "glove.6B.zip").rename("data/glove.6B.zip")
    [path] = vector_source().paths
    whole = path.read_bytes()
    path.write_bytes(whole.splitlines(keepends=True)[0])
    sources._unpack_once.cache_clear()  # as in a new process
    assert vector_source().paths[0].read_bytes() == whole


def test_a_setting_of_the_builder_is_ruled_out_by_an_official_file(cli):
    cli("data", "download")
    usual, rare = (configure("smoke", task="NE", entities=entities) for entities in ("names", "rare"))
    assert possible([usual, rare]) == [usual]
    done = cli("train", "--preset", "smoke", "--task", "NE", "--entities", "rare")
    assert done.status == 2 and "built from books" in done.err.splitlines()[-1]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda lines: [*lines[:5], "6 ", *lines[6:]],
        lambda lines: [*lines[:5], lines[5] + "\tand more", *lines[6:]],
        lambda lines: lines[1:],
        lambda lines: lines[:5] + lines[6:],
        lambda lines: lines[:-1],
        lambda lines: [*lines[:-1], lines[-1].partition("\t")[0]],
        lambda lines: [*lines[:-1], lines[-1].replace("\t", " ")],
        lambda lines: [*lines[:-1], lines[-1].replace("XXXXX", "it")],
    ],
)
def test_each_kind_of_flaw_costs_one_question(cli, spoil):
    cli("data", "download", "cbt")
    path = Path("data/cbt/cbtest_CN_train.txt")
    texts, whole = path.read_text().split("\n\n"), [one.question for one in read_cbt(path)]
    for n in (0, 7):
        texts[n] = "\n".join(spoil(texts[n].splitlines()))
    path.write_text("\n\n".join(texts))
    flaws = []
    assert [one.question for one in read_cbt(path, flaws)] == whole[1:7] + whole[8:] and len(flaws) == 2
    with pytest.raises(InputError, match="line"):
        list(read_cbt(path))


def test_a_damaged_archive_is_named_and_fetched_again(cli, served):
    Path("data/glove.6B.zip").write_bytes((served / "glove.6B.zip").read_bytes()[:-40])
    done = cli("data", "download", "glove")
    assert done.status == 0 and "glove.6B.zip: can't be unpacked" in done.err and "Downloading" in done.err


def test_a_record_says_how_an_official_training_file_was_read(cli):
    cli("data", "download")
    path = Path("data/cbt/cbtest_CN_train.txt")
    questions = path.read_text().split("\n\n")[:-1]

    def trained(questions, *flags):
        path.write_text("\n\n".join([*questions, ""]))
        done = cli("train", "--preset", "smoke", "--model", "as-reader", "--budget", 32, "--json", *flags)
        return json.loads(done.out)["data"] if done.status == 0 else done.err

    own, shared = trained(questions, "--reach", 1), trained(questions)
    assert (own["reach"], shared["reach"], shared["skipped"]) == (1, 4, 0) and shared["stories"] < own["stories"] / 2
    assert own["questions"] == shared["questions"] and own["questions"]["train"] == len(questions)
    # A stored run that had no sharing must not be taken for this one.
    assert provenance(configure("smoke"))[1]["train"] != digest([[path]]) == own["origins"]["train"]

    flawed = [questions[0].replace("XXXXX", "it"), questions[1].replace("|", "|unheard|", 1)]
    backwards = trained([*flawed, *questions[::-1]])
    assert (backwards["reach"], backwards["skipped"], backwards["questions"]) == (1, 2, own["questions"])
    assert "line 21" in (refusal := trained(flawed * 50 + questions)) and "100 questions are flawed" in refusal
