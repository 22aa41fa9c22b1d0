import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from cog_llm import LLM
from cog_llm.weights.cache import Cache
from cog_llm.weights.cache.listing import list_stored
from tests.support import ROOT
from tests.support.hub import publish
from tests.support.in_process import call_cli, resolve
from tests.support.processes import assert_refused, run_cli
from tests.support.tiny_adapters import write_adapter
from tests.support.tiny_tokenizer import write_model


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COG_LLM_CACHE_DIR", str(tmp_path / "cache"))


def cache(*words, run=call_cli):
    result = run("cache", *words)
    assert result.returncode == 0, result.stderr
    return result.stdout


def kinds():
    return sorted(item.kind for item in list_stored(Path("cache")))


def test_a_model_is_listed_with_all_that_was_made_of_it_and_removed_with_it(hub, tmp_path):
    assert cache("list").startswith("0.0 kB in ")
    publish(hub, write_model(tmp_path / "base"))
    lora = write_adapter(tmp_path / "lora", base="org/name")
    for model in ("org/name", lora):
        resolve(model).release()
    for used in Path("cache").rglob(".inventory.json"):
        os.utime(used, (1e9, 1e9))
    resolve("org/name").release()
    listing = cache("list")
    assert re.search(rf"^org/name \+ {lora} +converted +\d+\.\d kB +2001-09-", listing, re.M)
    assert re.search(r"^org/name +converted +\S+ kB +20[2-9]\d-", listing, re.M)
    assert re.search(r"^org/name +Hub download ", listing, re.M)
    assert_refused(call_cli("cache", "remove", "org/nane"), "Did you mean 'org/name'")
    assert_refused(call_cli("cache", "remove"), "--all")
    cache("remove", "lora")
    assert kinds().count("converted") == 1
    cache("remove", "--log-level", "info", "org/name")
    assert kinds() == []
    assert (resolve(lora).folder / "openvino_model.bin").exists()


@pytest.mark.slow
async def test_a_model_in_use_is_not_removed_until_it_is_closed_or_replaced(tiny_model, tmp_path):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    for model in (tiny_model, other):
        resolve(model).release()
    async with LLM(tiny_model) as llm:
        await llm.reload(other)
        assert "in use" in cache("list", other, run=run_cli)
        assert_refused(run_cli("cache", "remove", other), "E1315")
        removal = cache("remove", "--all", run=run_cli)
        assert f"Removed {tiny_model} " in removal
        assert f"Kept, since it is in use: {other} " in removal
        assert (await llm.generate("red", max_tokens=2)).output_token_count
    cache("remove", "--all", run=run_cli)
    assert kinds() == []


def test_a_build_is_kept_while_it_runs_and_removed_if_it_was_cut_off(tmp_path):
    def build(staging):
        (staging / "half").write_text("x")
        assert "Kept" in cache("remove", "--all")

    store = Cache(tmp_path / "cache")
    entry = store.entry("tarballs", "", [1], build, ["m.tar"])
    assert (entry / "half").exists()
    store.holds.clear()
    entry.rename(entry.with_suffix(".partial"))
    assert kinds() == ["unfinished"]
    cache("remove", "--all")
    assert kinds() == []


def test_an_entry_of_the_first_release_goes_by_its_label(tmp_path):
    with tarfile.open(ROOT / "tests" / "released" / "stored" / "cache.tar.xz") as tarball:
        tarball.extractall(tmp_path / "cache", filter="data")
    assert kinds() == ["converted", "unpacked"]
    cache("remove", "https://example.com/checkpoint.tar")
    assert kinds() == ["unpacked"]
