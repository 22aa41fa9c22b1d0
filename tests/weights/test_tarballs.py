import errno
import hashlib
import io
import os
import random
import shutil
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import zstandard

from cog_llm import errors
from cog_llm.system.net import free_port
from cog_llm.weights.cache import Cache, NotCached
from cog_llm.weights.sources import archive, download, open_source, retry
from tests.support.file_server import FileServer
from tests.support.gpu_machine import write_program

FILES = {"config.json": b"{}", "big.bin": random.Random(8).randbytes(200_000)}
PART = 16_384


def tarball(files=FILES, compression="", prefix=""):
    """A value is a file's content, or a (type, link target) pair."""
    if compression == "zst":
        return zstandard.compress(tarball(files, "", prefix))
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(prefix + name)
            if isinstance(content, bytes):
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
            else:
                info.type, info.linkname = content
                archive.addfile(info)
    return buffer.getvalue()


def fetch(spec):
    cache = Cache(Path("cache").absolute())
    folder = open_source(str(spec), None, cache).folder
    cache.commit()
    return {p.name: p.read_bytes() for p in folder.iterdir() if not p.name.startswith(".")}


def refused(spec, message):
    with pytest.raises(errors.UserError, match=message) as caught:
        fetch(spec)
    with pytest.raises(NotCached):
        open_source(str(spec), None, Cache(Path("cache").absolute(), may_build=False))
    assert not list(Path("cache").rglob("*.partial"))
    return str(caught.value)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(download, "PART_BYTES", PART)
    monkeypatch.setenv("PATH", "/nowhere")  # no pget
    with FileServer({"/w.tar": tarball()}) as running:
        running.weights = f"{running.url}/w.tar"
        yield running


@pytest.mark.parametrize(
    ("compression", "prefix"),
    [("", ""), ("gz", "./"), ("xz", "wrapper/"), ("bz2", "two/deep/"), ("zst", "")],
)
def test_every_form_unpacks_to_the_same_files(tmp_path, compression, prefix):
    (tmp_path / "weights").write_bytes(tarball(FILES | {"._big.bin": b"mac"}, compression, prefix))
    assert fetch(tmp_path / "weights") == FILES


def test_links_that_stay_inside_are_kept(tmp_path):
    links = {"soft": (tarfile.SYMTYPE, "config.json"), "hard": (tarfile.LNKTYPE, "config.json")}
    (tmp_path / "w.tar").write_bytes(tarball(FILES | links))
    assert fetch((tmp_path / "w.tar").as_uri()) == FILES | {"soft": b"{}", "hard": b"{}"}


@pytest.mark.parametrize(
    "entries",
    [
        {"../../../../escaped": b"x"},
        {"{outside}/escaped": b"x"},
        {"link": (tarfile.SYMTYPE, "{outside}")},
        {"link": (tarfile.SYMTYPE, "../other")},
        {"link": (tarfile.SYMTYPE, "{outside}"), "link/escaped": b"x"},
        {"link": (tarfile.SYMTYPE, "{outside}"), "link/escaped": (tarfile.SYMTYPE, "x")},
        {"here": (tarfile.SYMTYPE, "."), "up": (tarfile.SYMTYPE, "here/..")},
        {"link": (tarfile.LNKTYPE, "{outside}/w.tar")},
        {"link": (tarfile.LNKTYPE, "../../../../w.tar")},
        {"pipe": (tarfile.FIFOTYPE, "")},
    ],
)
def test_nothing_leaves_the_target(tmp_path, entries):
    def place(text):
        return text.format(outside=tmp_path)

    placed = {place(k): v if v == b"x" else (v[0], place(v[1])) for k, v in entries.items()}
    (tmp_path / "w.tar").write_bytes(tarball(FILES | placed))
    refused(tmp_path / "w.tar", "E1308")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "w.tar"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tarball()[:100_000], "not a whole tarball"),
        (tarball()[:1024], "not a whole tarball"),  # exactly between two files
        (tarball(compression="gz")[:-4], "not a whole tarball"),
        (tarball(compression="xz")[:50_000], "not a whole tarball"),
        (tarball(compression="zst")[:150_000], "not a whole tarball"),
        (b"", "not a whole tarball"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b"PK\x03\x04", "zip"),
    ],
    ids=range(8),
)
def test_a_file_that_is_not_a_whole_tarball_is_refused(server, data, message):
    server.files["/w.tar"] = data
    server.ranges = bool(data)
    refused(server.weights, f"E1308.*{message}")
    assert not list(Path("cache").rglob("*.download"))


def header(kind, size=0, marks=()):
    info = tarfile.TarInfo("name")
    info.type = kind
    info.size = size
    block = bytearray(info.tobuf(tarfile.GNU_FORMAT))
    for place in marks:
        block[place] = 1
    block[148:156] = b" " * 8
    block[148:155] = b"%06o\0" % sum(block)
    return bytes(block)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (header(tarfile.GNUTYPE_SPARSE, marks=[482]), "a header is invalid"),  # its map goes on
        (header(tarfile.GNUTYPE_LONGNAME) * 2000, "a header is invalid"),
        (header(tarfile.XHDTYPE, 2**40), "impossible size"),
        (header(tarfile.REGTYPE, -1) + bytes(1024), "impossible size"),
        (tarball({"a/b": b"", "link": (tarfile.LNKTYPE, "a")}), "not a file"),
        (tarball({"a" * 300: b""}), "name too long"),
        (tarball({"link": (tarfile.SYMTYPE, "a" * 5000)}), "name too long"),
        (tarball({"a/" * 1500 + "b": b""}), "nested too deeply"),
    ],
    ids=range(8),
)
def test_a_malformed_entry_is_the_tarballs_fault(tmp_path, data, message):
    (tmp_path / "w.tar").write_bytes(data)
    refused(tmp_path / "w.tar", f"E1308.*{message}")


def test_a_rate_limit_is_waited_out_as_told_or_named(server, monkeypatch):
    whole = server.files["/w.tar"]
    waits = []

    def sleep(seconds):
        waits.append(seconds)
        server.files["/w.tar"] = whole

    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=sleep))
    server.files["/w.tar"] = (429, {"Retry-After": 3600}, b"")
    refused(server.weights, "E1306.*limits requests. Try again in 3600 s")
    server.files["/w.tar"] = (429, {"Retry-After": 40}, b"")
    assert (fetch(server.weights), waits) == (FILES, [40])


def test_a_shortage_of_descriptors_costs_no_downloaded_part(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "unpack", Mock(side_effect=OSError(errno.EMFILE, "No")))
        refused(server.weights, "E1309.*Too many files")
    assert fetch(server.weights) == FILES
    assert server.sent == len(server.files["/w.tar"])


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_outlasts_a_cut_and_passing_errors(server, ranges):
    server.ranges = ranges
    server.cut_once_at = 100_000
    server.statuses = [503, 429]
    assert fetch(server.weights) == FILES
    if ranges:
        assert server.sent == len(server.files["/w.tar"])


def test_a_download_that_fails_goes_on_at_the_next_start(server, monkeypatch):
    monkeypatch.setattr(download, "_CONNECTIONS", 1)
    server.budget = 100_000
    refused(server.weights, "E1306")
    server.budget = None
    assert fetch(server.weights) == FILES
    assert server.sent < len(server.files["/w.tar"]) + PART


def test_parts_of_an_older_file_are_not_mixed_in(server, monkeypatch):
    monkeypatch.setattr(download, "_CONNECTIONS", 1)
    server.budget = 100_000
    refused(server.weights, "E1306")
    newer = FILES | {"big.bin": FILES["big.bin"][::-1]}
    server.budget = None
    server.files["/w.tar"] = tarball(newer)
    assert fetch(server.weights) == newer


def test_the_cache_is_keyed_by_source_but_not_by_signature(server):
    server.files["/other.tar"] = tarball({"config.json": b"[]"})
    assert fetch(f"{server.weights}?id=1&X-Amz-Signature=a") == FILES
    server.sent = 0
    assert fetch(f"{server.weights}?X-Amz-Signature=b&id=1") == FILES
    assert not server.sent
    fetch(f"{server.weights}?id=2")
    assert server.sent
    assert fetch(f"{server.url}/other.tar") == {"config.json": b"[]"}


def test_a_checksum_is_verified(server):
    refused(f"{server.weights}#sha256={'0' * 64}", "E1307")
    right = hashlib.sha256(server.files["/w.tar"]).hexdigest()
    assert fetch(f"{server.weights}#sha256={right.upper()}") == FILES


def test_two_starts_at_once_download_once(server):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(fetch, [server.weights] * 4)) == [FILES] * 4
    assert server.sent == len(server.files["/w.tar"])


def test_a_redirect_is_followed(server):
    server.files["/moved"] = (302, {"Location": "/w.tar?Signature=x"}, b"")
    assert fetch(f"{server.url}/moved") == FILES


def test_free_disk_is_checked_first(server, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=300_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    refused(server.weights, "E1309.*needs 409.6 kB")
    assert server.sent == 0


@pytest.mark.parametrize(("module", "name"), [(os, "pwrite"), (shutil, "copyfileobj")])
def test_a_disk_that_fills_up_leaves_nothing(server, monkeypatch, module, name):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(module, name, full)
    refused(server.weights, "E1309.*disk is full")
    assert {path.suffix for path in Path("cache").rglob("*") if path.is_file()} == {".lock"}


@pytest.mark.parametrize("fault", ["missing", "forbidden", "cut", "unreachable", "none"])
def test_no_secret_reaches_a_log_or_an_error(server, caplog, fault):
    url = server.weights.replace("//", "//user:SECRET@") + "?X-Amz-Signature=SECRET it's SECRET"
    server.statuses = {"missing": [404], "forbidden": [403]}.get(fault, [])
    server.budget = 0 if fault == "cut" else None
    if fault == "unreachable":
        url = url.replace(server.url.rpartition(":")[2], str(free_port()))
    caplog.set_level("DEBUG", "cog_llm")
    said = str(fetch(url).keys()) if fault == "none" else refused(url, "E1306")
    ours = [record.getMessage() for record in caplog.records if record.name == "cog_llm"]
    assert any("/w.tar" in message for message in ours)
    assert "SECRET" not in said + "".join(ours)


PGET = f"""#!{sys.executable}
import os, sys, urllib.request
assert sys.argv[1:3] == ["multifile", "-"] and "--pid-file" in sys.argv
url, destination = sys.stdin.read().split()
assert not os.path.exists(destination), "destination already exists"
data = urllib.request.urlopen(url + "?by=pget").read()
open(destination, "wb").write(data[: int(os.environ["PGET_KEEPS"])])
sys.exit(len(data) > int(os.environ["PGET_KEEPS"]))
"""


@pytest.mark.parametrize(("keeps", "requests"), [(10**9, 4), (100, 16)])
def test_pget_is_used_where_it_is_installed_and_its_failure_is_survived(
    server, tmp_path, monkeypatch, keeps, requests
):
    monkeypatch.setenv("PATH", str(write_program(tmp_path / "bin" / "pget", PGET).parent))
    monkeypatch.setenv("PGET_KEEPS", str(keeps))
    assert fetch(server.weights) == FILES
    assert (server.requests[2], len(server.requests)) == ("/w.tar?by=pget", requests)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("s3://bucket/w.tar", "E1000.*'s3'"),
        ("missing.tar", "E1000.*nothing at"),
        ("/no/such/folder", "E1000.*nothing at"),
        ("https://example.com/w.tar#sha256=abc", "E1300.*64 hex"),
        ("https://example.com/w.tar#md5=abc", "E1300.*only in #sha256"),
        ("http://", "E1306"),
    ],
)
def test_a_source_that_cannot_be_is_named(server, spec, message):
    with pytest.raises(errors.UserError, match=message):
        fetch(spec)
