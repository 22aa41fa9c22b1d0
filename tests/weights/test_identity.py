"""The weights that answer are those that the address has now, and everything says which."""

import asyncio
import hashlib
import json
import logging
import os
import re
import shutil
import socket
import tarfile
from pathlib import Path

import httpx
import pytest

from cog_llm import LLM, errors
from cog_llm.config import load_settings
from cog_llm.loading import prepare
from cog_llm.weights.cache.listing import list_stored
from cog_llm.weights.gguf.naming import choose
from cog_llm.weights.pack import pack
from cog_llm.weights.sources import local, retry
from tests.support import in_process
from tests.support.cog_client import CogClient
from tests.support.file_server import FileServer
from tests.support.gguf_files import write_gguf
from tests.support.hub import COMMITS, leave_in_the_hubs_cache, publish
from tests.support.in_process import call_cli
from tests.support.processes import Server, run_cli
from tests.support.stand_ins import openai_server
from tests.support.tiny_adapters import write_adapter
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, write_model, write_tokenizer

from .test_tarballs import tarball

TENSORS = "model.safetensors"
NEW_COMMIT = "c" * 40
GREEDY = {"temperature": 0, "max_tokens": 8}


def resolve(model, **settings):
    """Prepare it for vLLM, which loads a checkpoint as it is."""
    return in_process.resolve(model, **{"engine": "vllm"} | settings)


async def start(model, **settings):
    """Go as far as a start does before its engine, with the checks and any child process."""
    settings = {"model": model, "cache_dir": "cache", "engine": "vllm"} | settings
    return await prepare.prepare_model(load_settings(settings))


def tensors_of(model):
    return (model.folder / TENSORS).read_bytes()


def retrain(folder):
    """Change one weight, and leave the file's size and time as they were."""
    path = folder / TENSORS
    stat = path.stat()
    data = bytearray(path.read_bytes())
    data[len(data) // 2 + 1] ^= 0x80
    path.write_bytes(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    return folder


def as_tarball(folder):
    return tarball({path.name: path.read_bytes() for path in sorted(folder.iterdir())})


@pytest.fixture
def old(tmp_path):
    return write_model(tmp_path / "old")


@pytest.fixture
def new(old, tmp_path):
    return retrain(shutil.copytree(old, tmp_path / "new"))


@pytest.fixture
def web():
    with FileServer() as server:
        server.weights = f"{server.url}/w.tar"
        yield server


@pytest.mark.slow
async def test_a_start_from_the_hub_answers_with_the_newest_commit(hub, old, tmp_path, caplog):
    async def text(model):
        async with LLM(model, cache_dir="cache") as llm:
            return (await llm.generate("Hi", **GREEDY)).text

    other = write_model(tmp_path / "other", "qwen2")
    publish(hub, old)
    for model in ("org/name", other):
        resolve(model, engine="openvino")
    before = await text("org/name")
    publish(hub, other, commit=NEW_COMMIT)
    caplog.clear()
    assert await text("org/name") == await text(other) != before
    assert re.findall(r"Weights: org/name \(commit (\w+)", caplog.text) == [NEW_COMMIT]


@pytest.mark.slow
async def test_new_weights_mend_a_start_that_the_old_ones_fail(hub, old, stand_ins):
    config = (old / "config.json").read_text()
    (old / "config.json").write_text(config.replace("max_position_embeddings", "length"))
    publish(hub, old)
    llm = LLM("org/name", cache_dir="cache", **stand_ins.settings("vllm"))
    with pytest.raises(errors.InvalidConfig, match="no context length"):
        await llm.start()
    (old / "config.json").write_text(config)
    publish(hub, old, commit=NEW_COMMIT)
    async with llm:
        assert llm.info.identity.version == f"commit {NEW_COMMIT}"


def test_an_adapter_and_a_tokenizer_are_followed_too(hub, old, tmp_path):
    def identity():
        return str(resolve(old, lora="org/adapter", tokenizer="org/words").identity)

    for commit in ("1" * 40, "2" * 40):
        publish(hub, write_adapter(tmp_path / "a", salt=commit), repo="org/adapter", commit=commit)
        publish(hub, write_tokenizer(tmp_path / "t"), repo="org/words")
        assert f"+ adapter org/adapter (commit {commit})" in identity()
    publish(hub, tmp_path / "t", repo="org/words", commit=NEW_COMMIT)
    assert f"+ tokenizer org/words (commit {NEW_COMMIT})" in identity()


async def test_a_commit_and_a_checksum_need_no_request(hub, web, old):
    publish(hub, old)
    data = as_tarball(old)
    web.files["/w.tar"] = data
    pinned = f"{web.weights}#sha256={hashlib.sha256(data).hexdigest()}"
    resolve("org/name")
    resolve(pinned)
    hub.requests.clear()
    web.requests.clear()
    await asyncio.gather(start("org/name", revision=COMMITS["main"]), start(pinned))
    assert hub.requests + web.requests == []


TIME = {"Last-Modified": "Thu, 01 Jan 1970 00:00:00 GMT"}


@pytest.mark.parametrize(
    "etag", ["of its bytes", None, 'W/"1"', '"0-{size:x}"', '"{size:x}-5f3a1c2b"']
)
def test_new_weights_at_a_url_are_fetched_whatever_its_server_says(web, old, new, etag):
    for folder in (old, new, new):
        data = as_tarball(folder)
        headers = {} if etag == "of its bytes" else {"ETag": etag and etag.format(size=len(data))}
        web.files["/w.tar"] = 200, TIME | headers, data
        model = resolve(web.weights)
        assert tensors_of(model) == (folder / TENSORS).read_bytes()
    assert len(list(Path("cache/v1/tarballs").glob("*/config.json"))) == 2
    assert web.sent == len(data) * (2 if etag == "of its bytes" else 3)


@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Date={0}&X-Amz-Credential={0}&X-Amz-Signature={0}",
        "sv=1&se={0}&sr=b&sig={0}",
        "Expires={0}&Key-Pair-Id=K&Signature={0}",
        "token={0}",
        "auth_key={0}&exp={0}",
    ],
)
def test_a_newly_signed_url_downloads_nothing(web, old, query):
    web.files["/w.tar"] = data = as_tarball(old)
    first, second = (resolve(f"{web.weights}?{query.format(n)}") for n in (1, 2))
    assert (first.folder, web.sent) == (second.folder, len(data))


@pytest.mark.parametrize("name", ["token", "id", "st"])
@pytest.mark.parametrize("headers", [{}, {"ETag": '"1"'}])
def test_two_files_that_a_query_chooses_between_are_kept_apart(web, old, new, name, headers):
    for value, folder in (("a", old), ("b", new)):
        web.files["/w.tar"] = 200, headers, as_tarball(folder)
        model = resolve(f"{web.weights}?{name}={value}")
        assert tensors_of(model) == (folder / TENSORS).read_bytes()
    web.statuses = [403] * 9
    with pytest.raises(errors.DownloadFailed):
        resolve(f"{web.weights}?{name}=c")


def test_a_checksum_of_one_part_does_not_stand_for_the_others(web, old, tmp_path):
    write_gguf(old, tmp_path / "g" / "m.gguf", tensors_a_file=8)
    first, *_, last = sorted((tmp_path / "g").iterdir())
    web.files = {f"/{path.name}": path.read_bytes() for path in first.parent.iterdir()}
    url = f"{web.url}/{first.name}#sha256={hashlib.sha256(first.read_bytes()).hexdigest()}"
    resolve(url, engine="llama.cpp")
    web.files[f"/{last.name}"] = changed = last.read_bytes()[:-4] + b"1234"
    assert max(resolve(url, engine="llama.cpp").folder.glob("*.gguf")).read_bytes() == changed


@pytest.mark.parametrize("status", [503, 403, 404])
async def test_the_cached_copy_serves_if_the_source_does_not_say(hub, web, old, caplog, status):
    publish(hub, old)
    web.files["/w.tar"] = as_tarball(old)
    addresses = ("org/name", f"{web.weights}?Signature=SECRET")
    before = [resolve(address) for address in addresses]
    hub.statuses = [status] * 99
    web.statuses = [status] * 99
    assert await asyncio.gather(*map(start, addresses)) == before
    said = r"cannot be checked .* cached copy from 20\d\d-\d\d-\d\d \d\d:\d\d UTC serves \((\w+)"
    assert sorted(re.findall(said, caplog.text)) == ["ETag", "commit"]
    assert "SECRET" not in caplog.text


async def test_a_source_that_never_answers_is_given_up_on(old, monkeypatch, caplog):
    with FileServer({"/w.tar": as_tarball(old)}) as web:
        url = f"{web.url}/w.tar"
        before = resolve(url)
    monkeypatch.setattr(retry, "CHECK_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", httpx.URL(url).port)):
        assert await start(url) == before
    assert "No answer came within 0.2 s" in caplog.text


@pytest.mark.slow
async def test_one_fault_of_the_source_does_not_hide_new_weights(web, old, new):
    web.files["/w.tar"] = as_tarball(old)
    resolve(web.weights)
    web.files["/w.tar"] = as_tarball(new)
    web.statuses = [503]
    assert tensors_of(await start(web.weights)) == (new / TENSORS).read_bytes()


@pytest.mark.slow
async def test_new_weights_that_fail_are_an_error_and_cost_no_cached_copy(hub, old, new):
    publish(hub, old)
    before = resolve("org/name")
    publish(hub, new, commit=NEW_COMMIT)
    del hub.files[f"/org/name/resolve/{NEW_COMMIT}/{TENSORS}"]
    with pytest.raises(errors.DownloadFailed):
        await start("org/name")
    hub.statuses = [503] * 99
    assert await start("org/name") == before


@pytest.mark.slow
async def test_a_missing_file_that_is_then_uploaded_is_found(hub, old):
    (old / "tokenizer.json").rename("held")
    publish(hub, old)
    with pytest.raises(errors.TokenizerNotFound):
        resolve("org/name")
    Path("held").rename(old / "tokenizer.json")
    publish(hub, old)
    assert (await start("org/name")).tokenizer_folder.joinpath("tokenizer.json").exists()


@pytest.mark.parametrize("place", ["/api/models/org/name", TENSORS])
def test_one_503_from_the_hub_fails_no_start(hub, old, place):
    class FailsOnce(dict):
        has_failed = False

        def get(self, path, default):
            if path.endswith(place) and not self.has_failed:
                self.has_failed = True
                return 503, {}, b"{}"
            return super().get(path, default)

    publish(hub, old)
    hub.files = FailsOnce(hub.files)
    assert tensors_of(resolve("org/name")) == (old / TENSORS).read_bytes()
    assert hub.files.has_failed


@pytest.mark.parametrize("name", ["m-Q8_0.gguf", "a/Q8_0/m-Q8_0.gguf"])
def test_offline_a_gguf_file_in_the_hubs_own_cache_serves(hub, old, monkeypatch, name):
    write_gguf(old, Path("files", name))
    leave_in_the_hubs_cache("files", repo="org/m", commit=NEW_COMMIT)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model = resolve("org/m:Q8_0", engine="llama.cpp")
    assert str(model.identity) == f"org/m:{name} (commit {NEW_COMMIT})"


def test_what_was_made_of_half_a_commit_is_not_kept_for_the_whole(hub, old):
    leave_in_the_hubs_cache(old, without="generation_config.json")
    hub.statuses = [503] * 99
    assert resolve("org/name", engine="openvino").generation_config() == {}
    hub.statuses = []
    publish(hub, old)
    assert resolve("org/name", engine="openvino").generation_config() != {}


@pytest.mark.parametrize("prefix", ["mtp", "eagle3", "dflash", "dspark", "drafts/MTP"])
def test_a_draft_head_is_not_taken_for_the_model(prefix):
    head = f"{prefix}-m-Q8_0.gguf"
    assert choose("org/m", [head, "m-Q8_0.gguf"], "Q8_0") == "m-Q8_0.gguf"
    with pytest.raises(errors.ModelNotFound):
        choose("org/m", [head, "m-Q4_0.gguf"], "Q8_0")


@pytest.mark.parametrize("limit", [0, local.HASHED_AT_EACH_START], ids=["remembered", "small"])
def test_local_files_of_the_same_size_and_time_are_told_apart(old, tmp_path, monkeypatch, limit):
    def made():
        Path("w.tar").write_bytes(as_tarball(old))
        os.utime("w.tar", (0, 0))
        converted = resolve(old, engine="openvino").folder / "openvino_model.bin"
        merged = resolve(old, lora=adapter)
        return converted.read_bytes(), tensors_of(merged), tensors_of(resolve("w.tar"))

    monkeypatch.setattr(local, "HASHED_AT_EACH_START", limit)
    adapter = write_adapter(tmp_path / "adapter")
    before = made()
    retrain(old)
    assert all(a != b for a, b in zip(before, made(), strict=True))


def test_a_large_folder_is_read_once_and_one_that_is_loaded_in_place_never(old, monkeypatch):
    read = []
    sha256_of = local.sha256_of
    monkeypatch.setattr(local, "HASHED_AT_EACH_START", 0)
    monkeypatch.setattr(local, "sha256_of", lambda path: read.append(path.name) or sha256_of(path))
    assert resolve(old).identity.version.startswith("fingerprint ")
    assert read == []
    for _ in range(2):
        assert resolve(old, engine="openvino").identity.version.startswith("sha256 ")
    assert read.count(TENSORS) == 1


def test_a_folder_that_changes_while_it_is_converted_leaves_no_entry(old, monkeypatch):
    from cog_llm.weights.convert import export

    write = export.write_vocabulary
    monkeypatch.setattr(export, "write_vocabulary", lambda *a: retrain(old) and write(*a))
    with pytest.raises(errors.CorruptWeights, match="changed while it was being read"):
        resolve(old, engine="openvino")
    assert not list(Path("cache").rglob("openvino_model.bin"))


@pytest.mark.slow
async def test_removing_the_whole_cache_during_a_first_start_does_not_fail_it(old, monkeypatch):
    async def remove_first(settings):
        for item in list_stored(settings.cache_root):
            with item.claimed() as is_free:
                if is_free:
                    item.delete()
        return await cached_model(settings)

    cached_model = prepare.cached_model
    monkeypatch.setattr(prepare, "cached_model", remove_first)
    assert ((await start(old, engine="openvino")).folder / "openvino_model.bin").exists()


def test_removing_the_whole_cache_leaves_no_record_of_a_version(web, old):
    web.files["/w.tar"] = as_tarball(old)
    resolve(web.weights).release()
    assert list(Path("cache/v1/versions").iterdir())
    assert call_cli("cache", "remove", "--all", "--cache-dir", "cache").returncode == 0
    assert not list(Path("cache/v1/versions").iterdir())


@pytest.fixture
def merged_in_place(old, tmp_path):
    """As `merge_and_unload().save_pretrained()` leaves an adapter's own folder."""
    adapter = write_adapter(tmp_path / "adapter", base=old)
    for path in resolve(adapter).folder.glob("[!.]*"):
        shutil.copy(path, adapter)
    shutil.copy(old / "config.json", adapter)
    return adapter


def test_weights_beside_an_adapter_are_refused_until_it_is_said_which_they_are(
    hub, merged_in_place
):
    publish(hub, merged_in_place)
    once = (merged_in_place / TENSORS).read_bytes()
    for place in (merged_in_place, "org/name"):
        with pytest.raises(errors.InvalidConfig, match=r"`lora: none`.*same place as `model`"):
            resolve(place)
        model = resolve(place, lora="none")
        assert (tensors_of(model), list(model.folder.glob("adapter*"))) == (once, [])
        assert tensors_of(resolve(place, lora=place)) != once


def test_a_retrained_adapter_is_not_added_to_the_one_that_was_packed(old, tmp_path):
    pack(resolve(write_adapter(tmp_path / "adapter", base=old)), tmp_path / "tuned.tar")
    write_adapter(tmp_path / "adapter", base=old, salt="again")
    with pytest.raises(errors.AdapterMismatch, match="merged in already"):
        resolve("tuned.tar", lora="adapter")


def test_an_adapter_that_would_get_other_prompts_or_the_bases_text_is_refused(old, tmp_path):
    adapter = write_tokenizer(write_adapter(tmp_path / "adapter", base=old), CHAT_TEMPLATE + "!")
    with pytest.raises(errors.AdapterMismatch, match="chat template of its own"):
        resolve(old, loras={"a": adapter})
    Path("chosen.jinja").write_text(CHAT_TEMPLATE)
    assert resolve(old, loras={"a": adapter}, chat_template="chosen.jinja").adapters
    with pytest.raises(errors.InvalidConfig, match="cannot be merged into the server"):
        resolve(adapter, engine_url="127.0.0.1:1")


@pytest.mark.slow
async def test_pack_carries_the_settings_that_describe_the_model(old, triton, caplog):
    Path("own.jinja").write_text("Own " + CHAT_TEMPLATE)
    own = {"chat_template": "own.jinja", "prompt_template": "Q: {prompt}", "end_ids": [400]}
    own |= {"stop_sequences": ["END"], "response_template": "hermes", "add_bos": False}
    Path("config.yaml").write_text(json.dumps(own | {"system_prompt": "Be 'brief'."}))
    result = run_cli("pack", old, "--engine", "vllm", "-o", "m.tar")
    assert """--system-prompt='Be '"'"'brief'"'"'.'""" in result.stdout
    Path("config.yaml").unlink()
    Path("own.jinja").unlink()
    assert run_cli("pack", "m.tar", "-o", "again.tar").returncode == 0  # converted this time
    async with LLM("again.tar", engine_url=triton.url) as llm:
        prompt = await llm.render("Hi")
        assert (prompt.text, prompt.ids[0] == 1, llm.info.end_ids[0]) == ("Q: Hi", False, 400)
        assert (await llm.render(messages=[{"role": "user", "content": "Hi"}])).text[:4] == "Own "
        assert llm._pipeline.read({"prompt": "Hi"}).stop == ("END",)
        assert "The weights bring these settings: chat_template" in caplog.text
    async with LLM("again.tar", engine_url=triton.url, prompt_template="A: {prompt}") as llm:
        assert (await llm.render("Hi")).text == "A: Hi"


def test_pack_leaves_out_what_a_trainer_keeps_beside_the_model(old):
    for name in ("training_args.bin", "optimizer.pt", "checkpoint-5/config.json", "wandb/a.yaml"):
        (old / name).parent.mkdir(exist_ok=True)
        (old / name).write_text("hub_token: SECRET")
    pack(resolve(old), Path("m.tar"))
    assert b"SECRET" not in Path("m.tar").read_bytes()


@pytest.mark.slow
async def test_every_place_names_the_base_its_commit_and_the_adapters(
    hub, old, tmp_path, stand_ins, caplog
):
    publish(hub, old)
    adapter = write_adapter(tmp_path / "adapter", base="org/name")
    checksum = pack(resolve(adapter), Path("m.tar")).checksum
    with tarfile.open("m.tar") as archive:
        packed = json.load(archive.extractfile("cog-llm.json"))["weights"]
    (merged,) = packed["adapters"]
    assert (packed["name"], packed["version"]) == ("org/name", f"commit {COMMITS['main']}")
    assert re.fullmatch(r"adapter sha256 \w{64}", f"{merged['name']} {merged['version']}")
    said = f"m.tar (sha256 {checksum}) [packed from org/name (commit {COMMITS['main']}) + adapter"

    caplog.set_level(logging.INFO, "cog_llm")
    async with LLM("m.tar", **stand_ins.settings("vllm")) as llm, openai_server(llm) as url:
        assert said in caplog.text
        async with httpx.AsyncClient(trust_env=False) as http:
            (card,) = (await http.get(f"{url}/v1/models")).json()["data"]
    assert (card["weights"]["version"], card["weights"]["packed_from"]) == (
        f"sha256 {checksum}",
        packed,
    )
    flags = ("--model", "m.tar", "--engine", "vllm", "--engine-executable", stand_ins.folder)
    assert said in run_cli("doctor", *flags).stdout
    server = await asyncio.to_thread(Server("--api", "cog", *flags).__enter__)
    try:
        for _ in range(2):
            assert said in (await CogClient(server.url).predict(prompt="Hi", max_tokens=1))["logs"]
    finally:
        await asyncio.to_thread(server.__exit__)
