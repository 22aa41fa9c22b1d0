import itertools
import random
import re

import pytest

from cog_llm import errors
from cog_llm.structured_output.patterns import choices_regex, plain_regex

ALPHABET = "a1 \n.é-"
TEXTS = ["".join(chars) for n in range(4) for chars in itertools.product(ALPHABET, repeat=n)]
ATOMS = ["a", "1", r"\.", "é", ".", r"\d", r"\w", r"\s", r"\D", r"\W", r"\S", r"\n", "[^a]"]
ATOMS += ["[a-z1]", r"[^\d\s]", r"[\W\-]", "(?s:.)", r"\x61", "(?P<n{n}>a)", "()"]
COUNTS = ["", "", "", "?", "*", "+", "{2}", "{,2}", "{1,}", "{0}", "+?", "{1,2}?"]


def random_pattern(rng, depth=2):
    def part():
        inner = depth and rng.random() < 0.3
        atom = f"(?:{random_pattern(rng, depth - 1)})" if inner else rng.choice(ATOMS)
        return atom.replace("{n}", str(rng.getrandbits(40))) + rng.choice(COUNTS)

    ways = ["".join(part() for _ in range(rng.randint(0, 3))) for _ in range(rng.randint(1, 3))]
    return "|".join(ways)


@pytest.mark.slow
def test_a_rewritten_pattern_matches_the_same_texts_in_the_plainest_syntax():
    rng = random.Random(3)
    for _ in range(150):
        pattern = rng.choice(["{}", "^(?:{})$", r"\A(?:{})\Z"]).format(f"a|{random_pattern(rng)}")
        plain = plain_regex(pattern)
        assert not re.search(r"[.^$*+]|\\[^u]|\(\?|\(\)|\|\)|\(\|", plain), plain
        original = re.compile(pattern, re.ASCII)
        rewritten = re.compile(plain)
        for text in TEXTS:
            assert bool(original.fullmatch(text)) == bool(rewritten.fullmatch(text)), pattern


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        ("(a", "unterminated"),
        (r"(a)\1", "back-reference"),
        ("a(?=b)", "look-ahead"),
        ("(?<!a)b", "look-behind"),
        (r"\ba", r"\\b"),
        ("a^b", "away from its ends"),
        ("(a$)+", "away from its ends"),
        ("(?i)yes", r"\[Yy\]es"),
        ("a(?i:b)", r"\[Yy\]es"),
        ("a++", "possessive"),
        (r"[^\s\S]", "matches nothing"),
        (r"\ud800", "matches nothing"),
        ("^$", "only an empty"),
        ("a{99999999999}", "too large"),
        ("(" * 5000 + ")" * 5000, "so deep"),
    ],
    ids=lambda text: text[:20],
)
def test_what_no_grammar_can_enforce_is_refused_by_name(pattern, named):
    with pytest.raises(errors.InvalidSchema, match=named) as caught:
        plain_regex(pattern)
    assert caught.value.param == "regex"


def test_choices_are_text_and_never_syntax():
    choices = ["a.b", "(x|y)*", "\\d", "日本\n", '"q"']
    pattern = re.compile(choices_regex(choices))
    assert all(map(pattern.fullmatch, choices))
    assert not any(map(pattern.fullmatch, ["a-b", "x", "", "1", "q"]))
