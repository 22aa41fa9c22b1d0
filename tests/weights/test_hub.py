"""The real Hub client, against a loopback server that speaks the Hub's protocol."""

import asyncio
import re
from pathlib import Path

import pytest

from cog_llm import errors
from cog_llm.config import load_settings
from cog_llm.loading.prepare import prepare_model
from cog_llm.weights.convert.checkpoint import Checkpoint
from tests.support.hub import COMMITS, TOKEN, leave_in_the_hubs_cache, publish
from tests.support.in_process import resolve
from tests.support.processes import eventually, wait_for
from tests.support.tiny_tokenizer import write_model


def prepare(model="org/name", **settings):
    return resolve(model, **settings)


async def start():
    """Prepare it as a start does: from the cache if that is current, and else in a child."""
    return await prepare_model(load_settings({"model": "org/name", "cache_dir": "cache"}))


async def test_a_second_start_only_asks_for_the_commit_and_each_revision_has_its_own(hub, tmp_path):
    publish(hub, write_model(tmp_path / "one", "llama-tied-sharded"))
    publish(hub, write_model(tmp_path / "two", "qwen2"), "v2")
    first = prepare()
    other = prepare(revision="v2")
    assert (first.config()["model_type"], other.config()["model_type"]) == ("llama", "qwen2")
    hub.requests.clear()
    assert await start() == first
    assert [path.partition("?")[0] for path in hub.requests if "org" in path] == [
        "/api/models/org/name"
    ]


def test_a_download_cut_between_shards_is_not_trusted(hub, tmp_path):
    publish(hub, write_model(tmp_path / "model", "mistral"))
    last = next(path for path in hub.files if "00002-of-00002" in path)
    held = hub.files.pop(last)
    with pytest.raises(errors.DownloadFailed):
        prepare()
    hub.files[last] = held
    assert (prepare().folder / "openvino_model.bin").exists()


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, tmp_path):
    publish(hub, write_model(tmp_path / "model", model_type="gemma"))
    with pytest.raises(errors.UnsupportedModel, match="--model org/name"):
        prepare()
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


def test_an_export_on_the_hub_is_fetched_whole(hub, tmp_path):
    publish(hub, prepare(model=write_model(tmp_path / "model")).folder)
    assert (prepare().folder / "openvino_model.bin").stat().st_size > 0


@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [
        (401, "GatedRepo", "E1302.*HF_TOKEN"),
        (404, "RepoNotFound", "E1301.*spelling"),
        (404, "RevisionNotFound", "E1301.*revision"),
        (500, "Other", "E1306"),
    ],
)
def test_the_hubs_refusals_say_what_to_do(hub, caplog, status, kind, message):
    caplog.set_level("DEBUG", "cog_llm")
    hub.files["/api/models/org/name"] = (status, {"X-Error-Code": kind}, b"{}")
    with pytest.raises(errors.UserError, match=message) as caught:
        prepare()
    assert TOKEN not in caplog.text + str(caught.value)


@pytest.mark.parametrize(("status", "tries"), [(500, 4), (429, 6), (400, 1)])
def test_only_a_failure_that_may_pass_is_tried_again(hub, status, tries):
    hub.files["/api/models/org/name"] = (status, {}, b"{}")
    with pytest.raises(errors.DownloadFailed):
        prepare()
    assert sum("org/name" in path for path in hub.requests) == tries


@pytest.mark.slow
async def test_a_refusal_reaches_the_caller_from_the_child_without_the_token(hub, caplog):
    caplog.set_level("DEBUG", "cog_llm")
    hub.files["/api/models/org/name"] = (401, {"X-Error-Code": "GatedRepo"}, b"{}")
    with pytest.raises(errors.ModelGated, match="HF_TOKEN") as caught:
        await start()
    assert TOKEN not in caplog.text + str(caught.value)


def limited(seconds):
    return 429, {"RateLimit": f'"api";r=0;t={seconds}'}, b"{}"


async def lift_once_told(server, path, caplog):
    """Refuse the path until we say that we wait."""
    held = server.files[path]
    server.files[path] = limited(1)
    preparing = asyncio.create_task(start())
    await eventually(lambda: preparing.done() or "The Hub limits our requests" in caplog.text)
    server.files[path] = held
    return await preparing


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", ["/api/models/org/name", f"/org/name/resolve/{COMMITS['main']}/config.json"]
)
async def test_a_rate_limit_is_waited_out(hub, tmp_path, caplog, path):
    publish(hub, write_model(tmp_path / "model"))
    assert (await lift_once_told(hub, path, caplog)).config()["model_type"] == "llama"
    assert re.search(r"Trying again in 2 s|Waiting 2.0s", caplog.text)


def test_a_rate_limit_that_lasts_is_named_at_once(hub):
    hub.files["/api/models/org/name"] = limited(3600)
    with pytest.raises(errors.DownloadFailed, match=r"HTTP 429.*in 3600 s.*HF_TOKEN"):
        prepare()
    assert sum("org/name" in path for path in hub.requests) == 1


@pytest.mark.parametrize("lacking", ["*.safetensors", "tokenizer*"])
def test_half_a_model_found_during_an_outage_is_not_remembered(hub, tmp_path, lacking):
    model = write_model(tmp_path / "model")
    leave_in_the_hubs_cache(model, lacking)
    hub.files["/api/models/org/name"] = (500, {}, b"{}")
    with pytest.raises(errors.DownloadFailed, match="the Hub's own cache do not serve"):
        prepare()
    publish(hub, model)
    assert (prepare().folder / "openvino_model.bin").exists()


def test_a_tokenizer_in_the_hubs_cache_serves_during_an_outage(hub, tmp_path):
    leave_in_the_hubs_cache(write_model(tmp_path / "model"), "*.safetensors")
    hub.files["/api/models/org/name"] = (500, {}, b"{}")
    model = prepare(engine_url="http://127.0.0.1:1")
    assert (model.tokenizer_folder / "tokenizer.json").exists()


@pytest.mark.parametrize("is_export", [False, True])
def test_damage_that_reaches_the_hubs_cache_is_downloaded_again(hub, tmp_path, is_export):
    model = write_model(tmp_path / "model")
    publish(hub, prepare(model=model, cache_dir="other").folder if is_export else model)
    weights = prepare().folder / "openvino_model.bin"
    good = weights.read_bytes()
    if is_export:  # ours is a link to the Hub's copy
        weights.write_bytes(good[:-100] + bytes(100))
    else:
        for path in [weights, *Path("cache").rglob("config.json"), *Path("cache").rglob("*.safe*")]:
            path.write_bytes(bytes(path.stat().st_size))
    assert (prepare().folder / weights.name).read_bytes() == good


def test_shards_come_together_and_each_is_converted_without_waiting_for_the_next(
    hub, tmp_path, monkeypatch
):
    publish(hub, write_model(tmp_path / "model", "mistral"))
    hub.hold_from = 0
    hub.held_path = "00002-of-00002.safetensors"
    read = Checkpoint.read

    def read_and_release(checkpoint, name, shape):
        values = read(checkpoint, name, shape)  # the first is in the first shard
        wait_for(lambda: any(path.endswith(hub.held_path) for path in hub.requests))
        hub.release.set()
        return values

    monkeypatch.setattr(Checkpoint, "read", read_and_release)
    converted = prepare().folder / "openvino_model.bin"
    local = prepare(model=tmp_path / "model").folder / "openvino_model.bin"
    assert converted.read_bytes() == local.read_bytes()
