"""The CPU engine's grammars: what they allow, and what real XGrammar makes of them."""

import itertools
import json
import random
import re
import threading
from decimal import Decimal

import pytest
import regex

from cog_llm import errors
from cog_llm.engines.openvino.worker import grammars
from cog_llm.engines.openvino.worker.pipeline import GenAiPipeline
from cog_llm.request.constraints import constraint_of
from cog_llm.request.inputs import Inputs
from cog_llm.request.options import SamplingParams
from cog_llm.structured_output.grammar import ebnf_of
from cog_llm.structured_output.schemas import Grammar
from cog_llm.text.detokenizer import Detokenizer
from cog_llm.text.tokenizer import Tokenizer
from tests.support.schemas import GENERATED
from tests.test_patterns import TEXTS, random_pattern

from .test_scheduler import ended, worker  # noqa: F401

_PIECE = re.compile(r'"((?:\\.|[^"\\])*)"|(\[(?:\\.|[^\]\\])*\])|(\w+)| ')


def constraint(**inputs):
    return constraint_of(Inputs.parse(inputs), is_hosted=False, takes_all=True)


def matcher(**inputs):
    """The EBNF as a pattern with a subroutine for each rule."""

    def piece(found):
        text, characters, name = found.groups()
        if text is not None:
            return "(?:" + (text if "\\" in text else regex.escape(text)) + ")"
        return characters or (f"(?&{name})" if name else "")

    rules = [line.split(" ::= ") for line in ebnf_of(constraint(**inputs).grammar).splitlines()]
    defined = "".join(f"(?P<{name}>{_PIECE.sub(piece, body)})" for name, body in rules)
    return regex.compile(f"(?(DEFINE){defined})(?&root)").fullmatch


@pytest.mark.parametrize(("schema", "value"), GENERATED.values(), ids=GENERATED)
def test_a_valid_value_is_allowed_however_it_is_laid_out(schema, value):
    allows = matcher(json_schema=schema)
    for layout in ({}, {"indent": 4}, {"separators": (",", ":")}):
        text = json.dumps(value, ensure_ascii=False, **layout)
        assert allows(text)
        assert constraint(json_schema=schema).problem(text) is None


def test_white_space_is_bounded():
    allows = matcher(json_schema={"type": "array", "items": {"type": "null"}})
    assert allows("[\n        null,\n\tnull\n]")
    assert not any(map(allows, ["[\n\nnull]", f"[\n{' ' * 41}null]", " []", "[] ", "[null ,null]"]))


# What these ask for is left to validation.
LOOSE = {"frozenset", "set", "old-optional"}


@pytest.mark.slow
def test_whatever_a_random_model_writes_under_the_real_grammar_is_valid(worker, tiny_model):  # noqa: F811
    engine = worker(2000)
    finished = set()
    token_bytes = Tokenizer.load(tiny_model).token_bytes
    options = {"sampling": SamplingParams(temperature=5.0, top_p=1.0), "end_ids": [2]}
    for name, (schema, _) in GENERATED.items():
        held = constraint(json_schema=schema)
        asked = [engine.ask([1], 400, grammar=held.grammar, seed=n, **options) for n in range(6)]
        for client in asked:
            engine.steps_until(client)
            if client.ids[-1] == 2 and name not in LOOSE:
                text = "".join(map(Detokenizer(token_bytes).feed, client.ids))
                # XGrammar counts a surrogate's or an overlong form's bytes as one character.
                text = re.sub("\ufffd{2,4}", "\ufffd", text)
                assert held.problem(text) is None, (name, text)
                finished.add(name)
    assert len(finished) > 0.85 * len(GENERATED)


def test_a_regex_allows_just_what_python_matches():
    rng = random.Random(5)
    for _ in range(60):
        allows = matcher(regex=(pattern := f"a|{random_pattern(rng, 1)}"))
        for text in TEXTS:
            assert bool(allows(text)) == bool(re.fullmatch(pattern, text, re.ASCII)), pattern


def test_bounds_allow_just_the_numbers_within_them():
    rng = random.Random(6)
    texts = [*map(str, range(-130, 131, 3)), "0", "0.0", "0.25", "-0.25", "0.250", "9.99", "-9.991"]
    for _ in range(40):
        low, high = sorted(map(Decimal, rng.sample(texts, 2)))
        kind = rng.choice(["number", "integer"])
        is_open = rng.random() < 0.5
        keys = ("exclusiveMinimum", "exclusiveMaximum") if is_open else ("minimum", "maximum")
        allows = matcher(json_schema={"type": kind, keys[0]: float(low), keys[1]: float(high + 2)})
        for text in texts:
            inside = low <= Decimal(text) <= high + 2
            inside &= not (is_open and Decimal(text) in (low, high + 2))
            assert bool(allows(text)) == (inside and (kind == "number" or "." not in text))


def test_many_choices_are_all_allowed_and_nothing_else():
    choices = ["".join(chars) for n in (2, 7) for chars in itertools.product("a|é", repeat=n)]
    allows = matcher(choices=choices)
    assert all(map(allows, choices))
    assert not any(map(allows, ["", "a", "aaa", "a" * 8]))


def test_what_would_slow_every_step_is_left_to_validation():
    ways = [
        {"properties": {"a": {"type": "string"}, f"b{n}": {}}, "required": ["a", f"b{n}"]}
        for n in range(200)
    ]
    for schema, text in [
        ({"anyOf": ways}, '{"c": 1}'),
        ({"type": "string", "maxLength": 1000}, f'"{"a" * 1001}"'),
    ]:
        assert matcher(json_schema=schema)(text)
        assert constraint(json_schema=schema).problem(text)
    tagged = [{"properties": {"a": {"const": n}}, "required": ["a"]} for n in range(200)]
    assert not matcher(json_schema={"anyOf": tagged})('{"a": 200}')


def under(pattern):
    return {"grammar": Grammar("regex", pattern), "end_ids": [2]}


def test_compiling_holds_up_no_stream_and_is_dropped_with_its_client(worker, monkeypatch):  # noqa: F811
    engine = worker()
    release = threading.Event()
    seen = []

    def slow(grammar):
        seen.append(grammar.text)
        assert release.wait(60)
        return ebnf_of(grammar)

    monkeypatch.setattr(grammars, "ebnf_of", slow)
    clients = [engine.ask([1], 9, **under(letter)) for letter in "abcdefgh"]
    assert len(ended(engine, [1], 50).ids) == 50
    for client in clients:
        client.left = True
    release.set()
    assert ended(engine, [1], 9, **under("z")).ids[-1] == 2
    assert seen == ["a", "z"]


@pytest.mark.parametrize(
    ("error", "code"),
    [(MemoryError(), "E2000"), (OSError(28, "full"), "E2000"), (RuntimeError(), "E1008")],
)
def test_a_failure_to_compile_is_not_remembered(worker, monkeypatch, error, code):  # noqa: F811
    def fail(*_):
        raise error

    engine = worker()
    with monkeypatch.context() as patch, pytest.raises(errors.CogLLMError, match=code):  # noqa: PT012
        patch.setattr(GenAiPipeline, "compile", fail)
        ended(engine, [1], 9, **under("a"))
    assert ended(engine, [1], 9, **under("a")).ids[-1] == 2


@pytest.mark.parametrize("text", ["{", "[]", '{"type": 5}', '{"anyOf": [{"$ref": "#"}]}'])
def test_another_clients_bad_schema_does_not_end_the_worker(worker, text):  # noqa: F811
    engine = worker()
    with pytest.raises(errors.InvalidSchema):
        ended(engine, [1], 9, grammar=Grammar("json_schema", text))
    assert ended(engine, [1], 9).ended
