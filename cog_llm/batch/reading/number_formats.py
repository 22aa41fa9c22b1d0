"""A workbook's numbers and dates as the sheet shows them. openpyxl gives only the format's code.

The codes are those of ECMA-376, part 1, section 18.8.31. Separators are the English ones, since a
file does not say which its author saw.
"""

import datetime
import decimal
import operator
import re
from fractions import Fraction
from functools import lru_cache

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|e[+-]|.', re.IGNORECASE)
_CONDITION = re.compile(r"\[([<>=]|<=|>=|<>)(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, "=": operator.eq, "<>": operator.ne}
_COMPARISONS |= {">": operator.gt, ">=": operator.ge}
_DIGITS = ("0", "#", "?")


def general(value: float) -> str:
    """Return a number that has no format. A sheet keeps 15 digits, so 0.1 + 0.2 is 0.3 there."""
    return f"{value:.15g}" if value % 1 or abs(value) >= 1e21 else str(int(value))


def format_number(value: float, code: str) -> str:
    """Return a number in a format such as `0%` or `"$"#,##0.00`."""
    sign, tokens = _choose_section(value, _sections(code))
    # Without quoted text, colours and the like. Excel saves a space as an escaped one.
    symbols = [token for token in tokens if len(token) == 1 or token.upper() in ("E+", "E-", "\\ ")]
    pattern = "".join(symbols).replace("\\", "").upper()
    number = decimal.Decimal(general(abs(value))) * 100 ** pattern.count("%")
    fraction = re.search(r"([#0] +)?[#0?]+/([#?]+|[1-9]\d*)", pattern)
    scientific = re.search(r"(?:\.([#0]*))?E[+-](0*)", pattern)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        if fraction:
            text = _as_fraction(Fraction(number), fraction[2], is_mixed=bool(fraction[1]))
        elif scientific:
            mantissa, _, power = f"{number:.{len(scientific[1] or '')}E}".partition("E")
            text = f"{mantissa}E{int(power) if number else 0:+0{len(scientific[2]) + 1}}"
        elif any(digit in pattern for digit in _DIGITS):
            text = _fill_digits(number, tokens, pattern)
        else:
            plain = general(abs(value))
            text = "".join(plain if t.lower() in ("general", "@") else _literal(t) for t in tokens)
    return (sign if re.search("[1-9]", text) else "") + text.strip()


def format_moment(value: datetime.date | datetime.time | datetime.timedelta, code: str) -> str:
    """Return the parts of a date or a time that the format shows, in ISO order.

    A sheet orders them by its reader's locale, in which 01/02 could be either month.
    """
    parts = "".join(token for token in _sections(code)[0] if len(token) == 1).lower()
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if "s" in parts else "")
    shown = []
    if isinstance(value, datetime.date) and re.search("[yd]|mmm", parts):
        shown.append("%Y-%m-%d" if "d" in parts else "%Y-%m" if "m" in parts else "%Y")
    is_midnight = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    if re.search("[hs]", parts) and not (shown and is_midnight):
        shown.append("%H:%M:%S" if "s" in parts else "%H:%M")
    return value.strftime(" ".join(shown)) or str(value)


@lru_cache(maxsize=256)
def _sections(code: str) -> list[list[str]]:
    """Split a code into tokens, and into its sections for positive, negative and zero values."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections[:3]


def _choose_section(value: float, sections: list[list[str]]) -> tuple[str, list[str]]:
    """Return the sign to show, and the section. One for negative values has its own sign."""
    sign = "-" if value < 0 else ""
    conditions = [_CONDITION.search("".join(section)) for section in sections]
    if any(conditions):
        for condition, section in zip(conditions, sections, strict=True):
            if not condition or _COMPARISONS[condition[1]](value, float(condition[2])):
                return ("" if "-" in section[:2] else sign), section
        return sign, ["General"]
    if value < 0 and len(sections) > 1 and sections[1] != ["@"]:
        return "", sections[1]
    return sign, sections[2] if value == 0 and len(sections) > 2 else sections[0]


def _fill_digits(number: decimal.Decimal, tokens: list[str], pattern: str) -> str:
    """Put the digits in their places, outwards from the decimal point."""
    point = tokens.index(".") if "." in tokens else len(tokens)
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    before = [at for at in places if at < point]
    after = [at for at in places if at > point]
    thousands = re.search(r"[0#?](,+)[^0#?]*$", pattern)  # each comma after the digits scales
    number /= 1000 ** len(thousands[1]) if thousands else 1
    grouping = "," if re.search("[0#?],[0#?]", pattern) else ""
    whole, _, decimals = f"{number:{grouping}.{len(after)}f}".partition(".")
    whole = whole.lstrip("0").zfill(tokens[:point].count("0"))
    decimals = decimals.rstrip("0").ljust(tokens[point:].count("0"), "0")
    texts = [_literal(token) for token in tokens]
    for at in reversed(before):
        texts[at] = whole[-1:]
        whole = whole[:-1]
    first = min(places[0], point)
    texts[first] = whole + texts[first]  # the digits that have no place of their own
    for at, digit in zip(after, decimals, strict=False):
        texts[at] = digit
    return "".join(texts)


def _as_fraction(number: Fraction, denominator: str, *, is_mixed: bool) -> str:
    if denominator.isdigit():
        below = int(denominator)
    else:
        below = number.limit_denominator(10 ** len(denominator) - 1).denominator
    above = round(number * below)
    whole, above = divmod(above, below) if is_mixed else (0, above)
    return f"{whole or ''} {above}/{below}" if above else str(whole)


def _literal(token: str) -> str:
    """Return the text that a token shows by itself. Colours and padding show none."""
    if token.startswith("[$"):  # a currency, as in [$€-407]
        return token[2:-1].partition("-")[0]
    if token[0] in '"\\':
        return token[1:].removesuffix('"' if token[0] == '"' else "")
    return "" if token[0] in "[_*,0#?" else token
