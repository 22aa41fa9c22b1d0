"""GGUF files from every kind of place, and the tokenizer that is taken from them."""

import hashlib
import json
import logging
import random
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download

from cog_llm import errors
from cog_llm.text.tokenizer import Tokenizer, from_transformers, load_pretrained
from cog_llm.weights.gguf.header import read_metadata
from cog_llm.weights.gguf.naming import choose
from cog_llm.weights.gguf.tokenizer import write_tokenizer
from cog_llm.weights.model import Kind
from cog_llm.weights.pack import pack
from tests.support import GRANITE, SMOLLM2
from tests.support.file_server import FileServer
from tests.support.gguf_files import write_gguf
from tests.support.hub import publish
from tests.support.in_process import resolve
from tests.support.tiny_tokenizer import CHAT_TEMPLATE, write_model

TEXTS = ["Hello there, it's 12345.6!", "  two\n\n\tlines  ", "naïve 🦜 鬱 한국어", "a<|eot|>b</s>"]


def weights_of(model):
    assert (model.kind, model.engine) == (Kind.GGUF, "llama.cpp")
    return [path.read_bytes() for path in sorted(model.folder.glob("*.gguf"))]


@pytest.fixture(params=[0, 8], ids=["whole", "split"])
def parts(request, tiny_model, tmp_path):
    write_gguf(tiny_model, tmp_path / "modèle" / "tiny-Q4_K_M.gguf", tensors_a_file=request.param)
    return sorted((tmp_path / "modèle").iterdir())


def test_a_file_a_folder_a_url_and_a_tarball_give_the_same_model(parts, tmp_path):
    expected = [part.read_bytes() for part in parts]
    (parts[0].parent / "mmproj-f16.gguf").write_bytes(b"GGUF")
    checksum = f"#sha256={hashlib.sha256(expected[0]).hexdigest()}"
    pack(resolve(parts[0]), tmp_path / "packed.tar")
    with FileServer({f"/{part.name}": part.read_bytes() for part in parts}) as server:
        url = f"{server.url}/{parts[0].name}?download=true"
        for place in (
            parts[-1],
            parts[0].parent,
            f"{parts[0]}{checksum}",
            url + checksum,
            "packed.tar",
        ):
            model = resolve(place)
            assert weights_of(model) == expected
            assert (model.limits(None).context_length, model.end_ids()) == (4096, [2])
            assert Tokenizer.load(model.tokenizer_folder).pretrained.chat_template == CHAT_TEMPLATE
        for place in (parts[0], url):
            with pytest.raises(errors.ChecksumMismatch):
                resolve(f"{place}#sha256={'0' * 64}")


@pytest.mark.parametrize("spec", ["org/name:q4_k_m", "org/name"])
def test_only_the_chosen_file_is_downloaded_from_the_hub(hub, parts, spec):
    for other in ("tiny-Q8_0.gguf", "tiny-Q4_K_S.gguf"):
        (parts[0].parent / other).write_bytes(b"GGUF")
    publish(hub, parts[0].parent)
    model = resolve(spec)
    assert weights_of(model) == [part.read_bytes() for part in parts]
    assert {Path(path).name for path in hub.requests if ".gguf" in path} == {p.name for p in parts}


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ("Q4_K", "m.Q4_K.gguf"),
        ("f16", "m-F16.gguf"),
        ("Q2_K", "m-Q2_K.gguf"),
        ("UD-Q2_K", "m-UD-Q2_K.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("m-BF16.gguf", "m-BF16.gguf"),
        ("", "m-Q4_K_M.gguf"),
    ],
)
def test_a_quantisation_is_matched_as_a_whole_word(wanted, found):
    names = ["m.Q4_K", "m-Q4_K_M", "m-F16", "m-BF16", "mmproj-F16", "m-Q2_K", "m-UD-Q2_K"]
    names = [
        f"{name}.gguf" for name in (*names, *(f"Q8_0/m-Q8_0-0000{n}-of-00002" for n in (1, 2)))
    ]
    assert choose("org/name", names, wanted) == found
    with pytest.raises(errors.ModelNotFound, match=r"'Q4'.*m-Q4_K_M\.gguf"):
        choose("org/name", names, "Q4")


def test_beside_a_checkpoint_it_is_taken_only_for_its_engine(tmp_path):
    folder = write_model(tmp_path / "both")
    write_gguf(folder, folder / "tiny.gguf")
    assert resolve(folder).engine == "openvino"
    assert weights_of(resolve(folder, engine="llama.cpp"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pre"), [(SMOLLM2, "smollm"), (GRANITE, "dbrx")])
def test_a_byte_level_tokenizer_gives_the_ids_of_the_original(name, pre, tmp_path):
    folder = Path(snapshot_download(name, allow_patterns=["config.json", "token*.json"]))
    original = Tokenizer.load(folder)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = [original.backend.id_to_token(n) for n in range(original.backend.get_vocab_size())]
    added = {
        n: 3 if t.special else 4 for n, t in original.backend.get_added_tokens_decoder().items()
    }
    fields = {"model": "gpt2", "pre": pre, "tokens": tokens}
    fields["token_type"] = [added.get(n, 1) for n in range(len(tokens))]
    fields["merges"] = [m if isinstance(m, str) else " ".join(m) for m in model["merges"]]
    write_tokenizer(name, {f"tokenizer.ggml.{k}": v for k, v in fields.items()}, tmp_path)
    ours = Tokenizer.load(tmp_path)
    for text in [*TEXTS, Path(__file__).read_text(), "".join(tokens[n] for n in added)]:
        assert ours.encode(text) == original.encode(text)
    assert all(ours.token_bytes[n] == original.token_bytes[n] for n in range(0, len(tokens), 7))


def test_a_sentencepiece_tokenizer_reads_back_what_it_wrote(tiny_model, tmp_path):
    ours = Tokenizer.load(resolve(write_gguf(tiny_model, tmp_path / "m.gguf")).tokenizer_folder)
    original = Tokenizer.load(tiny_model)
    for text in (TEXTS[0], TEXTS[2], "The quick brown fox says hello"):
        assert ours.encode(text, add_bos=True) == original.encode(text, add_bos=True)
    assert (ours.special_ids, ours.eos_id) == (original.special_ids, 2)


def test_an_unknown_tokenizer_is_refused_and_can_be_replaced(tiny_model, tmp_path):
    file = write_gguf(tiny_model, tmp_path / "m.gguf")
    data = file.read_bytes()
    file.write_bytes(b"other".join(data.rsplit(b"llama", 1)))
    with pytest.raises(errors.TokenizerNotFound, match="Set `tokenizer`"):
        resolve(file)
    assert resolve(file, tokenizer=tiny_model).tokenizer_folder == tiny_model


def test_a_damaged_file_or_a_missing_part_is_named(tiny_model, tmp_path):
    first = write_gguf(tiny_model, tmp_path / "m.gguf", tensors_a_file=8)
    data = first.read_bytes()
    rng = random.Random(2)
    next(tmp_path.glob("*00002-of*")).unlink()
    with pytest.raises(errors.CorruptWeights, match="lacks its part"):
        resolve(first)
    for content, named in [(data, "one of 3 parts"), (b"version https://git-lfs", "lfs pull")]:
        (tmp_path / "renamed.gguf").write_bytes(content)
        with pytest.raises(errors.CorruptWeights, match=named):
            resolve(tmp_path / "renamed.gguf")
    for _ in range(200):
        first.write_bytes(data[: rng.randrange(4000)])
        with pytest.raises(errors.CorruptWeights):
            read_metadata(first)


@pytest.mark.parametrize("is_gguf", [True, False])
def test_a_large_vocabulary_is_not_taken_for_a_broken_mistral(
    tmp_path, monkeypatch, caplog, is_gguf
):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"{n}": n for n in range(100_001)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    (tmp_path / "config.json").write_text('{"gguf_architecture": "granite"}')
    if is_gguf:
        (tmp_path / "model.gguf").touch()
    from_transformers("AutoTokenizer")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    load_pretrained(tmp_path)
    assert ("incorrect regex" in caplog.text) != is_gguf
