import random
import re

import pytest
from tokenizers import Tokenizer, decoders, models

from cog_llm.errors import UnsupportedModel
from cog_llm.text.detokenizer import Detokenizer, TokenBytes

SAMPLES = [
    "ok 🦜 鬱",
    "red green  blue",
    " naïve\n\tcafé",
    "a \ufffd b",
    "don't . stop , ok ?",
    "\0",
]


def stream(tokenizer, ids, prompt_ids=()):
    decoder = Detokenizer(tokenizer.token_bytes, prompt_ids)
    return [decoder.feed(token_id) for token_id in ids] + [decoder.flush()]


def one_shot(tokenizer, ids):
    """The library's decode. For byte fallback it is redone, since it spoils good bytes near bad."""
    backend = tokenizer.backend
    if backend.token_to_id("<0x80>") is None:
        return backend.decode(ids, skip_special_tokens=True)
    data = b""
    for token in filter(None, map(backend.id_to_token, ids)):
        if re.fullmatch("<0x..>", token):
            data += bytes.fromhex(token[3:5])
        elif token not in tokenizer.special_ids:
            data += token.replace("▁", " ").encode()
    return data.decode(errors="replace").removeprefix(" ")


def test_spaces_survive(tokenizers):
    t5 = tokenizers["sentencepiece"]
    assert stream(t5, t5.encode("red green blue")) == ["red", " green", " blue", ""]


def test_the_first_token_keeps_its_space_after_a_prompt(tokenizer):
    prompt = tokenizer.encode("red")
    whole = tokenizer.encode("red green")
    assert "".join(stream(tokenizer, whole[len(prompt) :], prompt)) == " green"


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_characters_come_whole(tokenizers, kind):
    chunks = stream(tokenizers[kind], tokenizers[kind].encode("ok 🦜 鬱"))
    assert "".join(chunks) == "ok 🦜 鬱"
    assert "" in chunks[:-1]


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_a_replacement_character_that_the_model_wrote_is_kept(tokenizers, kind):
    assert "".join(stream(tokenizers[kind], tokenizers[kind].encode("a\ufffd"))) == "a\ufffd"


def test_a_stray_byte_is_replaced_and_spoils_nothing_else(tokenizers):
    tokenizer = tokenizers["byte-fallback"]
    ids = [tokenizer.backend.token_to_id(f"<0x{b:02X}>") for b in "鬱".encode() + b"\x80A\xf0\x9f"]
    assert "".join(stream(tokenizer, ids)) == "鬱\ufffdA\ufffd"


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_a_prompt_cut_inside_a_character_does_not_leak(tokenizers, kind):
    *prompt, last = tokenizers[kind].encode("ok 🦜")
    assert "".join(stream(tokenizers[kind], [last], prompt)) == "🦜"


def test_real_text_decodes_as_transformers_decodes_it(tokenizer):
    for text in SAMPLES:
        ids = tokenizer.encode(text, add_bos=True)
        expected = tokenizer.pretrained.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        assert "".join(stream(tokenizer, ids)) == expected


def test_any_ids_join_to_the_one_shot_decode(tokenizer):
    rng = random.Random(2)
    awkward = [i for text in SAMPLES for i in tokenizer.encode(text)]
    awkward += [*list(tokenizer.special_ids.values())[:5], 10**6]
    size = tokenizer.backend.get_vocab_size()
    for _ in range(3000):
        prompt = tokenizer.encode(rng.choice(["", *SAMPLES]), add_bos=rng.random() < 0.5)
        ids = [
            rng.choice(awkward) if rng.random() < 0.7 else rng.randrange(size)
            for _ in range(rng.randrange(12))
        ]
        streamed = "".join(stream(tokenizer, ids, prompt))
        assert one_shot(tokenizer, prompt) + streamed == one_shot(tokenizer, prompt + ids), ids


def test_a_decoder_that_needs_context_is_refused():
    backend = Tokenizer(models.WordPiece())
    backend.decoder = decoders.WordPiece()
    with pytest.raises(UnsupportedModel, match="WordPiece"):
        TokenBytes(backend)
