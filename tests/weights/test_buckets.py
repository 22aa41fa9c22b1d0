"""Packing into a real S3 server, and loading from it."""

import hashlib
import random
import re
import shutil
from pathlib import Path

import pytest

from cog_llm import errors
from cog_llm.weights import pack
from cog_llm.weights.sources import buckets
from tests.support.in_process import call_cli, resolve
from tests.support.processes import assert_refused
from tests.support.s3 import KEY, SECRET
from tests.support.tiny_adapters import write_adapter
from tests.weights.test_tarballs import FILES, fetch, refused, tarball


def put(address, data):
    buckets.upload(address, iter([data]), len(data))


def forget_credentials(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a b+c.tar", "run-2/m.tar.zst"])
def test_pack_uploads_in_parts_and_prints_the_line_that_loads_it(s3, tiny_model, tmp_path, name):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    extra = random.Random(0).randbytes(40 << 20)
    (folder / "extra.pt").write_bytes(extra)
    result = call_cli("pack", folder, "--engine", "vllm", "-o", f"s3://private/{name}")
    address, checksum = re.search(r"  model: (.*)#sha256=(\w+)", result.stdout).groups()
    assert address == f"s3://private/{name}"
    path = f"private/{name}".replace("+", "%2B").replace(" ", "%20")
    assert hashlib.sha256(s3.curl(path)).hexdigest() == checksum
    assert re.search(rb'etag: "\w+-3"', s3.curl(path, "-I"), re.I)
    model = resolve(f"{address}#sha256={checksum}", engine="vllm")
    assert (model.folder / "extra.pt").read_bytes() == extra
    assert SECRET not in result.stdout + result.stderr


def test_an_object_is_replaced_only_with_force_and_only_by_a_whole_one(s3, tiny_model, monkeypatch):
    words = ("pack", tiny_model, "--engine", "vllm", "-o", "s3://private/kept.tar")
    put("s3://private/kept.tar", b"old")
    assert_refused(call_cli(*words), "exists. Choose another name")

    def cut_short(contents):
        yield bytes(20 << 20)
        raise errors.CorruptWeights("It changed.")

    with monkeypatch.context() as patch:
        patch.setattr(pack, "_tar_blocks", cut_short)
        assert_refused(call_cli(*words, "--force"), "It changed.")
    assert s3.curl("private/kept.tar") == b"old"
    assert call_cli(*words, "--force").returncode == 0
    assert s3.curl("private/kept.tar") != b"old"


def test_an_unpinned_object_is_followed_and_an_adapter_can_be_one(s3, tiny_model, tmp_path):
    for files in (FILES, FILES | {"config.json": b"[]"}):
        put("s3://private/moving.tar", tarball(files))
        assert fetch("s3://private/moving.tar") == files
    adapter = write_adapter(tmp_path / "lora", base=tiny_model)
    put("s3://private/lora.tar", tarball({p.name: p.read_bytes() for p in adapter.iterdir()}))
    merged = resolve(tiny_model, engine="vllm", lora="s3://private/lora.tar")
    assert merged.merged == ["s3://private/lora.tar"]


def test_a_public_object_needs_no_credentials_and_a_private_one_names_them(s3, monkeypatch):
    for bucket in ("public", "private"):
        put(f"s3://{bucket}/w.tar", tarball())
    refused("s3://private/missing.tar", "E1306.*There is no s3://private/missing.tar")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-SECRET")
    assert "SECRET " not in refused("s3://private/w.tar", "E1306.*denied. Set AWS_ACCESS_KEY_ID")
    forget_credentials(monkeypatch)
    assert fetch("s3://public/w.tar") == FILES
    refused("s3://private/w.tar", "E1306.*Set AWS_ACCESS_KEY_ID")


def test_a_profile_of_the_aws_command_gives_the_keys_and_the_endpoint(s3, monkeypatch):
    put("s3://private/profile.tar", tarball())
    forget_credentials(monkeypatch)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    Path("config").write_text(f"[profile r2]\nendpoint_url = {s3.url}\n")
    Path("keys").write_text(f"[r2]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    monkeypatch.setenv("AWS_PROFILE", "r2")
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "keys")
    assert buckets._aws_profile()["endpoint_url"] == s3.url  # before any request is made
    assert fetch("s3://private/profile.tar") == FILES


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("s3://no-such-bucket/m.tar", "Check that its bucket exists"),
        ("s3://m.tar", "s3://BUCKET/FILE"),
        ("s3://key:hidden@private/m.tar", "s3://BUCKET/FILE"),
        ("https://host/m.tar", "start with s3://"),
    ],
)
def test_an_output_that_cannot_be_is_named(s3, tiny_model, output, message):
    result = call_cli("pack", tiny_model, "--engine", "vllm", "-o", output)
    assert_refused(result, message)
    assert "hidden" not in result.stderr
