import random
from dataclasses import replace

import pytest

from cog_llm.request.inputs import Inputs
from tests.support.formats import planner_for

from .test_detokenizer import one_shot
from .test_stops import naive


def play(tokenizer, ids, max_tokens=99, end_ids=(), **inputs):
    """A reply to a raw prompt that has no text of its own."""
    planner = replace(planner_for(tokenizer), end_ids=end_ids)
    given = {"prompt_ids": [tokenizer.eos_id], "max_tokens": max_tokens, **inputs}
    reply = planner.plan(Inputs.parse(given)).new_reply()
    for token_id in ids:
        reply.feed(token_id)
        if reply.finish_reason:
            break
    return "".join(reply.parts), reply.finish_reason, reply.token_count


@pytest.fixture
def smol(tokenizers):
    return tokenizers["byte-level"]


def test_held_text_is_flushed_at_the_end_token(smol):
    ids = [*smol.encode("a <"), 2]
    assert play(smol, ids, stop=["<end>"], end_ids=[2]) == ("a <", "stop", 3)


def test_held_text_is_flushed_at_max_tokens(smol):
    assert play(smol, smol.encode("a <"), 2, stop=["<end>"]) == ("a <", "length", 2)


def test_the_last_flush_still_passes_the_stops(smol):
    ids = smol.encode("ok 🦜")[:-1]
    assert play(smol, ids, len(ids), stop=[" \ufffd"]) == ("ok", "stop", len(ids))


def test_a_stop_on_the_last_token_is_a_stop(smol):
    assert play(smol, smol.encode("Say the END"), 3, stop=["END"]) == ("Say the ", "stop", 3)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|im_start|>", "Done."),
        ("<|im_start|>user", "Done."),
        (".<|im_start|>", "Done"),
        ("<|im_start|>system", "Done.user asks"),
        (".user", "Done"),
    ],
)
def test_special_tokens_work_in_stops_and_never_show(smol, stop, expected):
    ids = smol.encode("Done.<|im_start|>user asks")
    assert play(smol, ids, len(ids), stop=[stop])[0] == expected


def test_a_special_token_spelt_out_as_text_stops_too(smol):
    ids = [i for part in ("a<|", "im_start", "|>b") for i in smol.encode(part)]
    assert play(smol, ids, stop=["<|im_start|>"])[:2] == ("a", "stop")


@pytest.mark.parametrize(("keep", "expected"), [(False, "one"), (True, "one two")])
def test_a_stop_may_be_an_id_or_be_kept(smol, keep, expected):
    ids = smol.encode("one two three")
    assert play(smol, ids, stop_token_ids=ids[1:2], include_stop_str_in_output=keep) == (
        expected,
        "stop",
        2,
    )
    assert play(smol, ids, stop=[" two"], include_stop_str_in_output=keep) == (expected, "stop", 2)


def test_min_tokens_holds_off_the_end_token_but_not_a_stop(smol):
    a, b = smol.encode("a b")
    assert play(smol, [a, 2, b, 2], end_ids=[2], min_tokens=3) == ("a b", "stop", 4)
    assert play(smol, [a, b], stop=["b"], min_tokens=9) == ("a ", "stop", 2)


def test_decoding_and_stops_together_agree_with_the_oracles(tokenizer):
    rng = random.Random(3)
    pool = tokenizer.encode("the cat 🦜 and the hat,\n鬱 then the end.")
    for _ in range(1500):
        ids = rng.choices(pool, k=rng.randint(1, 20))
        text = one_shot(tokenizer, ids)
        starts = (rng.randrange(len(text) + 1) for _ in range(rng.randrange(3)))
        stops = [text[n : n + rng.randint(1, 6)] + rng.choice(["", "", "x"]) or "x" for n in starts]
        expected, stop = naive(text, stops)
        result = play(tokenizer, ids, len(ids), stop=stops)
        assert result[:2] == (expected, "stop" if stop else "length")
