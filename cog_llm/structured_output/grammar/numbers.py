"""The JSON numbers that a schema's bounds allow, as a term."""

from decimal import Decimal
from typing import Any

from .regexes import RegexReader
from .terms import ANYTHING, EMPTY, NOTHING, Term, Terms

_INTEGER = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
_EXPONENT = "([eE][-+]?[0-9]{1,2})?"
# A bound with more digits than this comes from the width of a machine's numbers.
_MAX_DIGITS = 40
_MAX_DIVISOR = 1000


def number_term(terms: Terms, schema: dict[str, Any]) -> Term:
    read = RegexReader(terms).whole
    limits = [
        _beyond(terms, bound, upwards=key.endswith("inimum"), or_at=key.startswith("m"))
        for key in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
        if key in schema and len(f"{(bound := Decimal(str(schema[key]))):f}") <= _MAX_DIGITS
    ]
    step = Decimal(str(schema.get("multipleOf", 0))).normalize()
    places = -int(step.as_tuple().exponent)
    if schema["type"] == "integer" or (step and places <= 0):
        form = read(f"-?{_INTEGER}")
        if places <= 0 and 1 < step <= _MAX_DIVISOR:
            limits.append(terms.chain(read("-?"), terms.multiple_of(int(step))))
    elif step:
        form = read(rf"-?{_INTEGER}(\.[0-9]{{1,{min(places, _MAX_DIGITS)}}})?")
    else:  # digits cannot be held to a bound before their exponent is known
        form = read(f"-?{_INTEGER}{_FRACTION}{'' if limits else _EXPONENT}")
    return terms.both(form, *limits)


def _beyond(terms: Terms, bound: Decimal, *, upwards: bool, or_at: bool) -> Term:
    """Of the numbers without an exponent, those on one side of a bound."""
    if not upwards:
        return terms.all_but(_beyond(terms, bound, upwards=True, or_at=not or_at))
    minus = terms.text("-")
    unsigned = terms.all_but(terms.chain(minus, ANYTHING))
    if bound > 0 or (not bound and not or_at):
        return terms.both(unsigned, _larger(terms, bound.copy_abs(), or_at))
    smaller = terms.all_but(_larger(terms, bound.copy_abs(), not or_at))
    return terms.either(unsigned, terms.chain(minus, smaller))


def _larger(terms: Terms, bound: Decimal, or_equal: bool) -> Term:
    read = RegexReader(terms).whole
    whole, _, fraction = f"{bound:f}".partition(".")
    fraction = fraction.rstrip("0")

    def above(digit: str, count: int) -> Term:
        pattern = rf"[{int(digit) + 1}-9][0-9]{{{count}}}.*"
        return NOTHING if digit == "9" else read(pattern)

    rest = read("[0-9]*" if or_equal else "0*[1-9][0-9]*")
    for digit in reversed(fraction):
        rest = terms.either(above(digit, 0), terms.chain(terms.text(digit), rest))
    rest = terms.chain(terms.text("."), rest)
    rest = terms.either(rest, EMPTY if or_equal and not fraction else NOTHING)
    for count, digit in enumerate(reversed(whole)):
        rest = terms.either(above(digit, count), terms.chain(terms.text(digit), rest))
    return terms.either(rest, read(rf"[0-9]{{{len(whole) + 1}}}.*"))
