import contextlib
import errno
import hashlib
import io
import math
import random
import shutil
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import zstandard

from cog_llm import errors
from cog_llm.system.net import free_port
from cog_llm.weights.cache import Cache, NotCached
from cog_llm.weights.sources import archive, download, open_source, retry
from tests.support.file_server import FileServer
from tests.support.gpu_machine import write_program
from tests.support.processes import wait_for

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
    monkeypatch.setattr(download, "MAX_PART_BYTES", PART)
    monkeypatch.setattr(archive, "_BUFFER", 2048)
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
        patch.setattr(archive, "_make_links", Mock(side_effect=OSError(errno.EMFILE, "No")))
        refused(server.weights, "E1309.*Too many files")
    assert fetch(server.weights) == FILES
    headers = len(server.files["/w.tar"]) - len(FILES["big.bin"])  # which are not kept
    assert server.sent == len(server.files["/w.tar"]) + headers


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_outlasts_a_cut_and_passing_errors(server, ranges):
    server.ranges = ranges
    server.cut_once_at = 100_000
    server.statuses = [503, 429]
    assert fetch(server.weights) == FILES
    if ranges:
        assert server.sent == len(server.files["/w.tar"])


@pytest.mark.parametrize("compression", ["", "gz", "zst"])
def test_a_download_that_fails_goes_on_at_the_next_start(server, monkeypatch, compression):
    monkeypatch.setattr(download, "_CONNECTIONS", 1)
    server.files["/w.tar"] = tarball(compression=compression)
    server.budget = 100_000
    refused(server.weights, "E1306")
    server.budget = None
    assert fetch(server.weights) == FILES
    assert server.sent < len(server.files["/w.tar"]) + PART
    assert not list(Path("cache").rglob("*.download"))


@pytest.mark.parametrize("seed", range(6))
def test_however_often_it_is_cut_the_files_and_the_checksum_are_right(server, seed):
    chance = random.Random(seed)
    sizes = [chance.choice([0, 511, 512, PART, 70_000, 150_001]) for _ in range(8)]
    files = {f"{n}.bin": chance.randbytes(size) for n, size in enumerate(sizes)} | FILES
    data = server.files["/w.tar"] = tarball(files, chance.choice(["", "", "gz"]))
    url = f"{server.weights}#sha256={hashlib.sha256(data).hexdigest()}"
    for _ in range(4):
        server.budget = chance.randrange(len(data) // 4)
        refused(url, "E1306")
    server.budget = None
    assert fetch(url) == files


def test_parts_from_before_a_reboot_are_not_trusted(server, monkeypatch):
    server.budget = 100_000
    refused(server.weights, "E1306")
    for path in Path("cache").rglob("*.download/[0-9]*"):
        path.write_bytes(bytes(path.stat().st_size))  # as a power cut may leave it
    monkeypatch.setattr(psutil, "boot_time", lambda: 1.0)
    server.budget = None
    assert fetch(server.weights) == FILES


def test_a_file_that_changes_between_two_tries_without_ranges_is_refused(server, monkeypatch):
    def change(seconds):
        newer = FILES | {"big.bin": FILES["big.bin"][::-1]}
        server.files["/w.tar"] = (200, {"ETag": None}, tarball(newer))

    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=change))
    server.files["/w.tar"] = (200, {"ETag": None}, tarball())
    server.ranges = False
    server.cut_once_at = 100_000
    refused(server.weights, "E1306.*changed during the download")


def disk_use():
    files = {path.stat().st_ino: path.stat().st_size for path in Path("cache").rglob("*.*")}
    return sum(files.values())


@pytest.mark.parametrize(("compression", "ranges"), [("", True), ("", False), ("gz", True)])
def test_it_unpacks_as_it_downloads_and_keeps_no_second_copy(
    server, monkeypatch, compression, ranges
):
    files = {"config.json": b"{}", "model.safetensors": random.Random(1).randbytes(2_000_000)}
    server.files["/w.tar"] = tarball(files, compression)
    server.ranges = ranges
    server.hold_from = 1_900_000
    tight = shutil.disk_usage("/")._replace(free=2_500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: tight)
    with ThreadPoolExecutor() as pool:
        fetched = pool.submit(fetch, server.weights)
        try:
            weights = wait_for(lambda: next(Path("cache").glob("*/*/*.partial/model*"), None))
            wait_for(lambda: weights.stat().st_size > 1_850_000)
            wait_for(lambda: suppressing_missing(disk_use) < 2_000_000)
        finally:
            server.release.set()
        assert fetched.result() == files


def suppressing_missing(measure):
    with contextlib.suppress(FileNotFoundError):  # a part was deleted meanwhile
        return measure()
    return math.inf


def test_a_stalled_connection_is_replaced(server, monkeypatch, caplog):
    monkeypatch.setattr(download, "STALL_SECONDS", 0.2)
    server.stall_once_at = 100_000
    assert fetch(server.weights) == FILES
    assert "The download was interrupted" in caplog.text


def test_a_damaged_copy_is_told_from_a_bad_tarball_by_its_checksum(server):
    right = hashlib.sha256(server.files["/w.tar"]).hexdigest()
    server.files["/w.tar"] = b"damage" + server.files["/w.tar"][6:]
    refused(f"{server.weights}#sha256={right}", "E1307")
    refused(server.weights, "E1308")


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
    usage = shutil.disk_usage("/")._replace(free=200_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    refused(server.weights, "E1309.*needs 204.8 kB")
    assert server.sent == 0


@pytest.mark.parametrize("suffix", [".part", ".bin"])
def test_a_disk_that_fills_up_leaves_nothing(server, monkeypatch, suffix):
    real_open = Path.open

    def open_on_a_full_disk(path, mode="r", *arguments, **keywords):
        is_full = path.suffix == suffix and mode in ("wb", "r+b")
        return real_open(Path("/dev/full") if is_full else path, mode, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", open_on_a_full_disk)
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
import os, sys, time, urllib.request
assert sys.argv[1:3] == ["multifile", "-"] and "--pid-file" in sys.argv
url, destination = sys.stdin.read().split()
assert "--force" in sys.argv or not os.path.exists(destination), "destination already exists"
data = urllib.request.urlopen(url + "?by=pget").read()
with open(destination, "wb", buffering=0) as file:
    file.write(data[: int(os.environ["PGET_KEEPS"])])
    time.sleep(int(os.environ["PGET_HANGS"]))
sys.exit(len(data) > int(os.environ["PGET_KEEPS"]))
"""


@pytest.mark.parametrize(
    ("keeps", "hangs"), [(10**9, 0), (0, 0), (100_000, 0), (100_000, 1000)], ids=str
)
def test_pget_is_used_where_it_is_installed_and_its_failure_or_stall_is_survived(
    server, tmp_path, monkeypatch, keeps, hangs
):
    monkeypatch.setattr(download, "STALL_SECONDS", 2 if hangs else 60)
    monkeypatch.setenv("PATH", str(write_program(tmp_path / "bin" / "pget", PGET).parent))
    monkeypatch.setenv("PGET_KEEPS", str(keeps))
    monkeypatch.setenv("PGET_HANGS", str(hangs))
    size = len(server.files["/w.tar"])
    assert fetch(server.weights) == FILES
    assert server.requests[2] == "/w.tar?by=pget"
    assert server.sent == size + max(size - keeps, 0)  # we fetch only what pget has not given


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ftp://host/w.tar", "E1000.*'ftp'"),
        ("s3://bucket", "E1300.*s3://BUCKET/FILE"),
        ("gs://bucket/folder/", "E1300.*gs://BUCKET/FILE"),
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
