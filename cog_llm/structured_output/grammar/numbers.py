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
    """Return the term for the spellings of the numbers that a schema allows."""
    read = RegexReader(terms).whole
    limits = []
    for keyword, side, inclusive in (
        ("minimum", _above, True),
        ("exclusiveMinimum", _above, False),
        ("maximum", _below, True),
        ("exclusiveMaximum", _below, False),
    ):
        if keyword in schema:
            bound = Decimal(str(schema[keyword]))
            if len(f"{bound:f}") <= _MAX_DIGITS:
                limits.append(side(terms, bound, inclusive))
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


def _below(terms: Terms, bound: Decimal, inclusive: bool) -> Term:
    return terms.all_but(_above(terms, bound, not inclusive))


def _above(terms: Terms, bound: Decimal, inclusive: bool) -> Term:
    """Return a term that, of the numbers without an exponent, matches those above a bound."""
    minus = terms.text("-")
    unsigned = terms.all_but(terms.chain(minus, ANYTHING))
    if bound > 0 or (bound == 0 and not inclusive):
        return terms.both(unsigned, _unsigned_above(terms, bound.copy_abs(), inclusive))
    smaller = terms.all_but(_unsigned_above(terms, bound.copy_abs(), not inclusive))
    return terms.either(unsigned, terms.chain(minus, smaller))


def _unsigned_above(terms: Terms, bound: Decimal, inclusive: bool) -> Term:
    """Do the same for numbers without a sign, digit by digit from the bound's last."""
    read = RegexReader(terms).whole
    whole, _, fraction = f"{bound:f}".partition(".")
    fraction = fraction.rstrip("0")

    def higher_digit(digit: str, count: int) -> Term:
        pattern = rf"[{int(digit) + 1}-9][0-9]{{{count}}}.*"
        return NOTHING if digit == "9" else read(pattern)

    rest = read("[0-9]*" if inclusive else "0*[1-9][0-9]*")
    for digit in reversed(fraction):
        rest = terms.either(higher_digit(digit, 0), terms.chain(terms.text(digit), rest))
    rest = terms.chain(terms.text("."), rest)
    rest = terms.either(rest, EMPTY if inclusive and not fraction else NOTHING)
    for count, digit in enumerate(reversed(whole)):
        rest = terms.either(higher_digit(digit, count), terms.chain(terms.text(digit), rest))
    return terms.either(rest, read(rf"[0-9]{{{len(whole) + 1}}}.*"))
