"""Finding a model's format: the one that is declared, or else the one its chat template shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..chat_template import probes
from ..chat_template.capabilities import TemplateCapabilities
from ..chat_template.encoder import ChatEncoder
from ..chat_template.probes import ANSWER, ARGUMENTS, REASONING, TOOL_NAMES, Message
from ..reasoning import ReasoningFormat, ReasoningMarkers, ReasoningParser
from ..special_tokens import SpecialTokens
from ..tool_calls import ToolCall
from ..tool_parser.format import ATOM, CallFormat
from ..tool_parser.parser import ToolCallParser
from ..tool_parser.state import Output
from ..tool_parser.values import parse_value
from . import known
from .declared import DeclaredCalls, read_template
from .learning import common_start, learn_calls, learn_reasoning, without_common_end
from .reply_format import ReplyFormat, reader_for


def recognise(
    encoder: ChatEncoder, capabilities: TemplateCapabilities, declared: Any = None, source: str = ""
) -> ReplyFormat:
    """Find a model's format. What is not `declared` comes from the chat template.

    `declared` is a known format's name or a response template, and `source` says whose it is.
    Raises ValueError if it is invalid.
    """
    samples = _Samples(encoder, capabilities)
    reasoning = None
    declared_calls = None
    calls: list[CallFormat | DeclaredCalls] = []
    if isinstance(declared, str):
        reasoning = next((form for form in known.REASONING if form.name == declared), None)
        calls += known.family(declared)
    elif declared is not None:
        reasoning, declared_calls = read_template(declared)

    if not (reasoning and reasoning.name):
        reasoning = _find_reasoning(samples) or reasoning
    thinks = bool(reasoning and reasoning.name)
    reasoning = reasoning or known.THINK

    one = samples.calls(reasoning, 1)
    two = samples.calls(reasoning, 2)
    reads_calls = True
    if declared_calls:
        # Where both read the probe alike, ours goes first, since it streams arguments.
        if one and _reads_probe([declared_calls], one, 1):
            calls += _formats_that_read(one, two)
        calls.append(declared_calls)
    elif not calls:
        calls += _formats_that_read(one, two) if one else _hinted_formats(samples)
        reads_calls = bool(calls) or not (one or capabilities.shows_tools)

    for name in dict.fromkeys(form.name for form in calls):
        reasoning = replace(reasoning, headers=[*reasoning.headers, *known.HEADERS.get(name, ())])
    if not source and (calls or thinks):
        source = "the chat template"
    return ReplyFormat(
        encoder.tokenizer,
        reasoning,
        calls,
        thinks=thinks,
        source=source,
        sample=one or "",
        reads_calls=reads_calls,
    )


@dataclass(frozen=True, slots=True)
class _Samples:
    """Renders made-up replies with a template, to show how its model writes them."""

    encoder: ChatEncoder
    capabilities: TemplateCapabilities

    def turn(self, *messages: Message) -> str:
        """Render all that follows a question: these messages, or else the generation prompt."""
        variables = {"add_generation_prompt": not messages, **self.capabilities.thinking(True)}
        chat = [probes.question(), *messages]
        tools = self.capabilities.probe_tools
        text = self.capabilities.try_render(self.encoder, chat, tools, variables)
        return text.rpartition(probes.QUESTION)[2]

    def reply(self, reasoning: ReasoningFormat, message: Message) -> str:
        """Render only what the model would write of a message, less its reasoning."""
        text = self.turn(message)
        start = common_start(text, self.turn())[0]
        markers = ReasoningMarkers(reasoning, SpecialTokens())
        parser = ReasoningParser(markers, markers.start_after(text[:start]))
        parts = parser.feed(text[start:]) + parser.finish()
        answer = "".join(part for part in parts if isinstance(part, str))
        # Some templates close reasoning that they leave out, opening and all.
        for close in reasoning.closes:
            if isinstance(close, str) and answer.lstrip().startswith(close):
                answer = answer.partition(close)[2]
                break
        return answer or text[start:]

    def calls(self, reasoning: ReasoningFormat, count: int) -> str | None:
        """Render this many calls, without the markup that an answer has too."""
        head, _, tail = self.reply(reasoning, probes.answer()).partition(ANSWER)
        text = self.reply(reasoning, probes.calling(count))
        text = text[common_start(text, head)[0] :]
        last_value = max(text.rfind(probes.VALUE), 0)
        end = text.find(tail.strip(), last_value) if tail.strip() else -1
        text = text[:end] if end > 0 else without_common_end(text, tail)
        return text.strip() if TOOL_NAMES[count - 1] in text and probes.VALUE in text else None


def _find_reasoning(samples: _Samples) -> ReasoningFormat | None:
    """Return the known format that the template hints at, unless it renders another."""
    answered = samples.turn(probes.answer(REASONING))
    called = samples.turn(probes.calling(1, REASONING))
    learnt = learn_reasoning(samples.turn(), answered, called)
    source = samples.encoder.source + answered
    form = next((f for f in known.REASONING if any(hint in source for hint in f.hints)), None)
    if form is None:
        return learnt
    is_rendered = any(isinstance(close, str) and close in answered for close in form.closes)
    if learnt and not is_rendered:
        return learnt
    if learnt and learnt.closing.strip() == form.closing.strip() and not learnt.headers:
        form = replace(form, closing=learnt.closing, lead=learnt.lead)  # with this model's spacing
    wrapper = next((pair for pair in known.WRAPPERS if all(tag in source for tag in pair)), None)
    return replace(form, wrapper=wrapper)


def _formats_that_read(one: str, two: str | None) -> list[CallFormat]:
    """Return the family that reads the samples of one and two calls, or else a learnt format."""

    def read_both(forms: Sequence[CallFormat]) -> bool:
        return _reads_probe(forms, one, 1) and (two is None or _reads_probe(forms, two, 2))

    for form in known.CALLS:
        if read_both([form]):
            return [form, *(other for other in known.family(form.name) if other != form)]
    for family in map(known.family, known.NAMES):
        if read_both(family):
            return family
    learnt = learn_calls(one, two)
    if learnt and _reads_probe([learnt], one, 1):
        return [learnt]
    # Some templates render Python calls more loosely than their models write them.
    return known.family("python") if one.startswith(f"[{TOOL_NAMES[0]}(") else []


def _hinted_formats(samples: _Samples) -> list[CallFormat]:
    """Return the formats whose markers are mentioned, for a template that shows no past calls."""
    encoder = samples.encoder
    capabilities = samples.capabilities
    forms = [form for form in known.CALLS if any(hint in encoder.source for hint in form.hints)]
    if not forms and capabilities.shows_tools:
        vocabulary = encoder.tokenizer.pretrained.get_added_vocab()
        forms = [form for form in known.CALLS if any(hint in vocabulary for hint in form.hints)]
    for name in [form.name for form in forms]:
        forms += [other for other in known.family(name) if other not in forms]
    # Past calls get the line breaks of the template's own example. Without them, SmolLM3 does not
    # answer from a result.
    example = capabilities.try_render(encoder, [probes.question()], capabilities.probe_tools)
    return [
        replace(form, gap="\n") if form.close and form.begin + "\n{" in example else form
        for form in forms
    ]


class _ProbeTools:
    """The probe's tools, as a `ToolSet`."""

    allowed = TOOL_NAMES

    def parameters(self, name: str) -> Mapping[str, Any]:
        return {"properties": probes.PARAMETERS["properties"] | {"zqc": {"type": "object"}}}

    def is_checked(self, name: str) -> bool:
        return True

    def accepts(self, name: str, arguments: dict[str, Any]) -> bool:
        return name in self.allowed


def _reads_probe(forms: Sequence[CallFormat | DeclaredCalls], text: str, count: int) -> bool:
    """Say whether they find the probe's calls, and leave at most a token that ends the turn."""
    found: list[Output] = []
    no_tokens = SpecialTokens()
    readers = [reader_for(form, no_tokens) for form in forms]
    parser = ToolCallParser(readers, _ProbeTools(), no_tokens, found.append)
    parser.feed(text)
    parser.finish()
    calls = [(c.name, parse_value(c.arguments)) for c in found[:count] if isinstance(c, ToolCall)]
    left = ATOM.findall("".join(map(str, found[count:])))
    is_turn_end = len(left) == 1 and left[0].startswith("<") and not left[0].startswith("</")
    return (is_turn_end or not left) and calls == [(name, ARGUMENTS) for name in TOOL_NAMES[:count]]
