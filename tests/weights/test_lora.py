"""Adapters that are merged into their base."""

import json
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from cog_llm import LLM, errors
from cog_llm.config import load_settings
from cog_llm.text.tokenizer import Tokenizer
from cog_llm.weights import tensors
from cog_llm.weights.cache import Cache
from cog_llm.weights.from_settings import open_sources
from cog_llm.weights.pack import pack
from tests import reference
from tests.support.hub import publish
from tests.support.in_process import resolve
from tests.support.tiny_adapters import ADAPTERS, save_adapter, write_adapter
from tests.support.tiny_models import VOCAB, random_tensor
from tests.support.tiny_tokenizer import write_model, write_tokenizer

from .test_convert import convert, last_logits

EXPECTED = reference.load("lora.json")
Q = "model.layers.0.self_attn.q_proj"


def assert_is(folder, kind="plain", tolerance=1e-2):
    logits = last_logits(folder, None)
    assert len(logits) == VOCAB + ADAPTERS[kind][2]
    ends = [*logits[:24], *logits[-24:]]
    assert ends == pytest.approx(EXPECTED[kind]["logits"], abs=tolerance)


def merged(model, **settings):
    """The checkpoint that a GPU engine gets."""
    settings = load_settings({"model": model, "cache_dir": "cache"} | settings)
    return open_sources(settings, Cache(settings.cache_root))[0].whole()


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base")


@pytest.fixture
def adapter(tmp_path, base):
    return write_adapter(tmp_path / "adapter", base=base)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_each_kind_of_adapter_computes_what_peft_does(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tensors, "BLOCK_VALUES", 700)  # so that each tensor takes several blocks
    base = write_model(tmp_path / "base", ADAPTERS[kind][0])
    adapter = write_adapter(tmp_path / "adapter", kind, base)
    assert_is(convert(adapter), kind)
    # For a GPU engine it keeps the base's type, and bf16 rounds more.
    assert_is(convert(shutil.copytree(merged(adapter), tmp_path / "merged")), kind, 0.1)


def test_the_adapter_may_be_beside_its_base_in_its_folder_or_in_a_tarball(base, adapter, tmp_path):
    assert_is(convert(base, lora=adapter))
    assert_is(convert(adapter, lora=shutil.copytree(adapter, tmp_path / "copy")))
    with tarfile.open(tmp_path / "adapter.tar", "w") as tarball:
        tarball.add(adapter, "run-3")
    assert_is(convert(tmp_path / "adapter.tar"))
    untuned = convert(base)
    assert_is(convert(write_adapter(base, base="gone/away"), lora=base))
    assert convert(base, lora=base) != untuned


def test_what_a_trainer_leaves_beside_an_adapter_is_not_taken_for_a_base(adapter, base):
    shutil.copy(base / "config.json", adapter)
    for name in ("training_args.bin", "value_head.safetensors", "._model.safetensors"):
        (adapter / name).write_text("x")
    assert_is(convert(adapter))


def test_an_adapter_that_is_not_applied_is_mentioned(base, caplog):
    write_adapter(base.parent / "run" / "checkpoint-9", salt="b")
    with pytest.raises(errors.CorruptWeights, match="adapters in checkpoint-9"):
        convert(base.parent / "run")
    write_adapter(base / "final")
    convert(base)
    assert "final is not applied" in caplog.text


def test_an_adapter_of_an_adapter_adds_to_it(base, tmp_path):
    first = write_adapter(tmp_path / "first", base=base, lora_alpha=3)
    same_norm = {"model.norm.weight": random_tensor("model.norm.weight", (64,))}
    rest = write_adapter(tmp_path / "rest", base=first, lora_alpha=5, tensors=same_norm)
    assert_is(convert(rest), tolerance=0.1)


async def test_from_the_hub_its_base_is_fetched_at_its_revision_and_only_once(hub, base, tmp_path):
    publish(hub, base, "v2", "org/base")
    publish(hub, write_adapter(tmp_path / "lora", base="org/base", revision="v2"), repo="me/lora")
    assert_is(convert("me/lora"))
    hub.requests.clear()
    info = await LLM(lora="me/lora", cache_dir="cache").inspect()
    asked = sorted(path.partition("?")[0] for path in hub.requests)
    assert asked == ["/api/models/me/lora", "/api/models/org/base/revision/v2"]
    assert info.merged == ("me/lora",)


def test_another_hub_model_of_the_same_shapes_is_a_wrong_base(hub, base, tmp_path):
    for repo in ("org/base-instruct", "mirror/Base"):
        publish(hub, base, repo=repo)
    lora = write_adapter(tmp_path / "lora", base="unsloth/Meta-Base-bnb-4bit")
    with pytest.raises(errors.AdapterMismatch, match="trained on unsloth/"):
        convert("org/base-instruct", lora=lora)
    assert_is(convert("mirror/Base", lora=lora))


def test_the_adapters_tokenizer_and_template_win(adapter):
    def prompt():
        tokenizer = Tokenizer.load(resolve(adapter).tokenizer_folder).pretrained
        return tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)

    from_base = prompt()
    write_tokenizer(adapter, None)
    assert prompt() == from_base
    write_tokenizer(adapter, "inline")
    assert prompt() == "inline"
    (adapter / "tokenizer.json").unlink()
    listed = {"chat_template": [{"name": "default", "template": "listed"}]}
    (adapter / "tokenizer_config.json").write_text(json.dumps(listed))
    assert prompt() == "listed"
    (adapter / "chat_template.jinja").write_text("alone")
    assert prompt() == "alone"


@pytest.mark.parametrize("engine", ["openvino", "vllm"])
def test_pack_ships_it_merged_and_it_is_never_merged_twice(adapter, tmp_path, engine):
    pack(resolve(adapter, engine=engine), Path("m.tar"))
    with tarfile.open("m.tar") as tarball:
        assert not [name for name in tarball.getnames() if "adapter" in name]
    for settings in ({}, {"lora": adapter}):
        assert_is(convert(tmp_path / "m.tar", **settings), tolerance=0.1)


def test_gpt2_has_its_weights_transposed_and_its_names_without_a_prefix(tmp_path):
    weight, down, up = np.random.RandomState(0).normal(size=(3, 4, 4)).astype("f4")
    base = write_model(tmp_path / "base", model_type="gpt2", tensors={"h.0.c_proj.weight": weight})
    names = [f"transformer.h.0.c_proj.lora_{half}.weight" for half in "AB"]
    config = {"r": 4, "lora_alpha": 4, "base_model_name_or_path": base}
    adapter = save_adapter(tmp_path / "lora", config, dict(zip(names, (down, up), strict=True)))
    result = load_file(merged(adapter) / "model.safetensors")["h.0.c_proj.weight"]
    assert result == pytest.approx(weight + (up @ down).T, abs=1e-5)


def test_no_whole_tensor_is_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK_VALUES", 1 << 14)
    large = np.ones((2000, 2000), "f4")
    base = write_model(tmp_path / "base", tensors={"a.weight": large, "b.weight": large})
    halves = {"a.lora_A.weight": large[:8].copy(), "a.lora_B.weight": large[:, :8].copy()}
    adapter = save_adapter(tmp_path / "lora", {"base_model_name_or_path": base}, halves)
    import cog_llm.weights.lora.merge  # noqa: F401 - its import is not the merge's memory

    tracemalloc.start()
    try:
        folder = merged(adapter)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < large.nbytes / 8
    assert (load_file(folder / "model.safetensors")["a.weight"] == 9).all()


def halves(module, inputs=64, outputs=64, value=1.0):
    shapes = {"A": (4, inputs), "B": (outputs, 4)}
    return {f"{module}.lora_{k}.weight": np.full(shape, value, "f4") for k, shape in shapes.items()}


UNSUPPORTED = errors.UnsupportedModel
MISMATCH = errors.AdapterMismatch
CORRUPT = errors.CorruptWeights


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        ({"peft_type": "IA3"}, UNSUPPORTED, "IA3"),
        ({"task_type": "SEQ_CLS"}, UNSUPPORTED, "SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, UNSUPPORTED, "pissa"),
        ({"alora_invocation_tokens": [1]}, UNSUPPORTED, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 1]]}, UNSUPPORTED, "layer_replication"),
        ({"target_parameters": ["experts"]}, UNSUPPORTED, "target_parameters"),
        ({"use_next_years_lora": True}, UNSUPPORTED, "use_next_years_lora"),
        ({"tensors": {f"{Q}.lora_E": np.ones(4, "f4")}}, UNSUPPORTED, "lora_E"),
        ({"tensors": {f"{Q}.lora_B.bias": np.ones(64, "f4")}}, UNSUPPORTED, "q_proj.bias"),
        ({"tensors": halves(Q, inputs=32)}, MISMATCH, r"q_proj is \[64, 32\]"),
        ({"tensors": halves(Q.replace("0", "2"))}, MISMATCH, "no model.layers.2"),
        ({"tensors": dict.fromkeys(halves(Q.replace("0", "1")))}, MISMATCH, "nothing for"),
        ({"tensors": {"model.norm.weight": np.ones(32, "f4")}}, MISMATCH, "norm"),
        ({"tensors": {"lm_head.weight": np.ones((520, 64), "f4")}}, CORRUPT, "only one"),
        ({"tensors": {f"{Q}.lora_B.weight": None}}, CORRUPT, "only some"),
        ({"tensors": {f"{Q}.lora_B.weight": np.ones(0, "f4")}}, CORRUPT, "empty"),
        ({"tensors": halves(Q, value=np.nan)}, CORRUPT, "diverged"),
        ({"use_dora": True}, CORRUPT, "only some"),
        ({"modules_to_save": ["score", "lm_head"]}, CORRUPT, "lists lm_head"),
        ({"r": 8}, CORRUPT, "rank 4"),
        ({"r": 0}, CORRUPT, "rank 4"),
        ({"lora_alpha": "big"}, CORRUPT, "lora_alpha"),
        ({"rank_pattern": {"(": 1}}, CORRUPT, "rank_pattern"),
        ({"base_model_name_or_path": "/content/gone"}, errors.GenericError, "`lora` to"),
        ({"base_model_name_or_path": "http://127.0.0.1:9/a"}, errors.GenericError, "`lora` to"),
        ({"base_model_name_or_path": None}, errors.GenericError, "`lora` to"),
    ],
)
def test_what_cannot_be_merged_exactly_is_refused_by_name(base, tmp_path, changes, error, named):
    with pytest.raises(error, match=named):
        convert(write_adapter(tmp_path / "lora", base=base, **changes))


def test_files_and_bases_that_cannot_be_merged_are_refused(base, adapter, tmp_path):
    quantised = write_model(tmp_path / "awq", quantization_config={"quant_method": "awq"})
    for model, named in ((quantised, "quantised"), (convert(base), "OpenVINO export")):
        with pytest.raises(UNSUPPORTED, match=named):
            merged(model, lora=adapter)
    with pytest.raises(CORRUPT, match=r"no adapter_config\.json"):
        convert(base, lora=quantised)
    with pytest.raises(errors.InvalidConfig, match="engine_url"):
        LLM(base, lora=adapter, engine_url="127.0.0.1:9")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(UNSUPPORTED, match="safe_serialization"):
        convert(adapter)


@pytest.mark.parametrize("engine", ["openvino", "vllm"])
@pytest.mark.parametrize("place", ["folder", "hub", "tokenizer"])
def test_templates_in_a_subfolder_are_packed(hub, base, tmp_path, place, engine):
    holder = write_tokenizer(tmp_path / "words") if place == "tokenizer" else base
    name = "additional_chat_templates/tool_use.jinja"
    (holder / name).parent.mkdir()
    (holder / name).write_text("with tools")
    publish(hub, base)
    model = "org/name" if place == "hub" else base
    tokenizer = holder if place == "tokenizer" else None
    pack(resolve(model, tokenizer=tokenizer, engine=engine), Path("m.tar"))
    with tarfile.open("m.tar") as tarball:
        assert tarball.extractfile(name).read() == b"with tools"
        assert name in json.load(tarball.extractfile("cog-llm.json"))["files"]
