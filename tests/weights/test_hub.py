"""The real Hub client, against a loopback server that speaks the Hub's protocol."""

import pytest

from cog_llm import errors
from cog_llm.config import load_settings
from cog_llm.runtime.prepare import prepare_model
from tests.support.hub import TOKEN, publish
from tests.support.tiny_tokenizer import write_model


async def prepare(**settings):
    return await prepare_model(
        load_settings({"model": "org/name", "cache_dir": "cache"} | settings)
    )


async def test_a_second_start_needs_no_network_and_each_revision_has_its_own(hub, tmp_path):
    publish(hub, write_model(tmp_path / "one", "llama-tied-sharded"))
    publish(hub, write_model(tmp_path / "two", "qwen2"), "v2")
    first, other = await prepare(), await prepare(revision="v2")
    assert (first.config()["model_type"], other.config()["model_type"]) == ("llama", "qwen2")
    hub.requests.clear()
    assert await prepare() == first
    assert not hub.requests


async def test_a_download_cut_between_shards_is_not_trusted(hub, tmp_path):
    publish(hub, write_model(tmp_path / "model", "mistral"))
    last = next(path for path in hub.files if "00002-of-00002" in path)
    held = hub.files.pop(last)
    with pytest.raises(errors.DownloadFailed):
        await prepare()
    hub.files[last] = held
    assert ((await prepare()).folder / "openvino_model.bin").exists()


async def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, tmp_path):
    publish(hub, write_model(tmp_path / "model", model_type="gemma"))
    with pytest.raises(errors.UnsupportedModel, match="--model org/name"):
        await prepare()
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


async def test_an_export_on_the_hub_is_fetched_whole(hub, tmp_path):
    publish(hub, (await prepare(model=write_model(tmp_path / "model"))).folder)
    assert ((await prepare()).folder / "openvino_model.bin").stat().st_size > 0


@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [
        (401, "GatedRepo", "E1302.*HF_TOKEN"),
        (404, "RepoNotFound", "E1301.*spelling"),
        (404, "RevisionNotFound", "E1301.*revision"),
        (500, "Other", "E1306"),
    ],
)
async def test_the_hubs_refusals_say_what_to_do(hub, caplog, status, kind, message):
    caplog.set_level("DEBUG", "cog_llm")
    hub.files["/api/models/org/name"] = (status, {"X-Error-Code": kind}, b"{}")
    with pytest.raises(errors.UserError, match=message) as caught:
        await prepare()
    assert TOKEN not in caplog.text + str(caught.value)
