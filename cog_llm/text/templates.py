"""Filling `{prompt}` and `{system_prompt}` in a prompt template."""

import re
import string

from ..errors import BadPromptTemplate, LimitExceeded, PromptTemplateError, brief
from ..system.log import logger

_FIELDS = ("prompt", "system_prompt")
# An identifier in braces, with any attribute, index, conversion or format spec. Possessive, so
# that a hostile template costs linear time.
_FIELD = re.compile(r"\{([^\W\d]\w*+)([.\[!:][^{}]*+)?\}")

# Literal text, then the field that follows it, if any.
Parts = list[tuple[str, str | None]]


def format_prompt(
    prompt: str, prompt_template: str | None, system_prompt: str | None, max_chars: int = 8 << 20
) -> str:
    """Fill the template once. Braces in the values are never interpreted."""
    parts = parse_template(prompt_template or "{prompt}")
    used = {field for _, field in parts}
    if prompt and "prompt" not in used:
        raise BadPromptTemplate(
            "The prompt template has no {prompt}, so your prompt would not be used. Add {prompt} "
            "to it, or set prompt_template to '{prompt}' to send the prompt as it is.",
            "prompt_template",
        )
    if system_prompt and "system_prompt" not in used:
        logger.warning("The system prompt is not used: the template has no {system_prompt}.")
    values = {"prompt": prompt, "system_prompt": system_prompt or "", None: ""}
    pieces = [piece for literal, field in parts for piece in (literal, values[field])]
    size = sum(map(len, pieces))
    if size > max_chars:  # repeated fields multiply the prompt
        raise LimitExceeded(
            f"prompt has {size:,} characters once filled in; send at most {max_chars:,}.", "prompt"
        )
    return "".join(pieces)


def fields_of(template: str | None) -> set[str | None]:
    """Return the names of the fields that a template has."""
    return {field for _, field in parse_template(template or "{prompt}")}


def parse_template(template: str) -> Parts:
    """Split a template at its fields, as `str.format` would if it can."""
    return _parse_format_string(template) or _parse_loosely(template)


def _parse_format_string(template: str) -> Parts | None:
    parts: Parts = []
    try:
        for literal, field, spec, conversion in string.Formatter().parse(template):
            if field is not None and (field not in _FIELDS or spec or conversion):
                return None
            parts.append((literal, field))
    except ValueError:
        return None
    return parts


def _parse_loosely(template: str) -> Parts:
    """Split a template whose other braces are text, as in an example of JSON."""
    parts: Parts = []
    start = 0
    for match in _FIELD.finditer(template):
        if match[1] not in _FIELDS or match[2]:
            raise PromptTemplateError(
                f"The prompt template has the field {brief(match[0])}, but only a plain {{prompt}} "
                "and {system_prompt} can be filled. Remove it, or move that text into the prompt.",
                "prompt_template",
            )
        parts.append((template[start : match.start()], match[1]))
        start = match.end()
    return [*parts, (template[start:], None)]
