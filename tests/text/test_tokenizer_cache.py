"""A prompt that is tokenised turn by turn has the ids of the whole."""

import random
from unittest import mock

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend

from cog_llm.text import tokenizer_cache
from cog_llm.text.tokenizer import Tokenizer, any_of, from_transformers

FILLERS = ["the", " tide", " ", "  ", "\n", "é", "e\u0301", "🦜", "<", ">", "[", "|", "a", "_", "A"]
ADDED = ["<a>", "<a>>", "<<a>", "a<", "<a><b>", "<b>", "<b", "[a]", "]<", "|[a", "<A>", " <b>", "<"]


def whole(backend, text):
    return backend.encode(text, add_special_tokens=False).ids


def turns(count, name="tide"):
    return "".join(f"<|im_start|>user\n{f'{name} {n} ' * 20}<|im_end|>\n" for n in range(count))


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(tokenizer_cache, "_MIN_CHARS", 1)


@pytest.fixture
def counted(tokenizers):
    """Makes an encoder, and the list of the texts that reach its tokenizer."""
    backend = tokenizers["byte-level"].backend
    texts = []

    def encode(text):
        texts.append(text)
        return whole(backend, text)

    with mock.patch.object(tokenizer_cache, "encode_with", lambda _, text: encode(text)):
        cuts = any_of(tokenizer_cache.safe_cuts(backend))
        yield lambda: (tokenizer_cache.CachingEncoder(backend, cuts), texts)


def test_real_tokenizers_give_the_ids_of_the_whole(tokenizer, short_pieces):
    rng = random.Random(0)
    specials = tokenizer_cache.safe_cuts(tokenizer.backend)
    assert specials
    words = FILLERS + sorted(specials)[:5]
    for _ in range(500):
        text = "".join(rng.choices(words, k=rng.randint(0, 12)))
        assert tokenizer.encode(text) == tokenizer.encode(text) == whole(tokenizer.backend, text)


@pytest.mark.slow
def test_so_do_added_tokens_that_strip_overlap_or_are_normalised(tokenizers, short_pieces):
    rng = random.Random(1)
    saved = tokenizers["byte-fallback"].backend.to_str()
    cut = 0
    chances = {"special": 0.8, "lstrip": 0.2, "rstrip": 0.3, "single_word": 0.2, "normalized": 0.2}
    for _ in range(500):
        backend = Backend.from_str(saved)
        added = rng.sample(ADDED, rng.randint(1, 5))
        backend.normalizer = rng.choice(
            [normalizers.Prepend("▁"), normalizers.Strip(), normalizers.NFC(), None]
        )
        backend.pre_tokenizer = rng.choice(
            [None, *(pre_tokenizers.Metaspace(prepend_scheme=s) for s in ("first", "always"))]
        )
        for text in added:
            flags = {name: rng.random() < chance for name, chance in chances.items()}
            backend.add_tokens([AddedToken(text, **flags)])
        cuts = tokenizer_cache.safe_cuts(backend)
        cut += not set(cuts).isdisjoint(added)
        encoder = tokenizer_cache.CachingEncoder(backend, any_of(cuts))
        for _ in range(20):
            text = "".join(rng.choices(FILLERS + added * 4, k=rng.randint(2, 8)))
            assert encoder.encode(text) == whole(backend, text), (text, added)
    assert cut > 100


def test_a_tokenizer_that_spells_out_special_tokens_is_never_cut(tiny_model, short_pieces):
    load = from_transformers("AutoTokenizer").from_pretrained
    tokenizer = Tokenizer(load(tiny_model, split_special_tokens=True))
    text = "a b".join(tokenizer.special_ids)
    assert tokenizer.encode(text) == whole(tokenizer.backend, text)


def test_a_chat_that_goes_on_costs_only_its_end(counted, tokenizers):
    encoder, texts = counted()
    encoder.encode(turns(50)).clear()  # what a caller does to its list is its own affair
    texts.clear()
    assert encoder.encode(turns(51)) == whole(tokenizers["byte-level"].backend, turns(51))
    assert len("".join(texts)) < len(turns(2))


def test_turns_that_are_not_used_are_forgotten_and_one_that_is_stays(counted, monkeypatch):
    monkeypatch.setattr(tokenizer_cache, "_MAX_TOKENS", 2000)
    encoder, texts = counted()
    for name in ["first", *range(30), "first"]:
        encoder.encode(turns(1, "system") + turns(1, name))
    assert [sum(name in text for text in texts) for name in ("system", "first")] == [1, 2]
