"""Finding a model's format: the one that is declared, or else the one its chat template shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..chat_template import probes
from ..chat_template.capabilities import TemplateCapabilities
from ..chat_template.encoder import ChatEncoder
from ..chat_template.probes import ANSWER, ARGUMENTS, THOUGHT, TOOL_NAMES
from ..reasoning import Reasoning, ReasoningFormat, ReasoningMarkers, ReasoningParser
from ..special_tokens import Marks
from ..tool_calls import ToolCall
from ..tool_parser.format import ATOM, CallFormat
from ..tool_parser.parser import ToolCallParser
from ..tool_parser.state import Output
from ..tool_parser.values import literal
from . import known
from .declared import DeclaredCalls, read_template
from .learning import common_start, learn_calls, learn_reasoning, without_common_end
from .reply_format import ReplyFormat


def recognise(
    chat: ChatEncoder, traits: TemplateCapabilities, declared: Any = None, source: str = ""
) -> ReplyFormat:
    """`declared` is a known format's name or a response template, and `source` says whose.

    Raises ValueError if it is invalid. What it leaves out comes from the chat template.
    """
    samples = _Samples(chat, traits)
    thought = None
    declared_calls = None
    calls: list[CallFormat | DeclaredCalls] = []
    if isinstance(declared, str):
        thought = next((form for form in known.THOUGHTS if form.name == declared), None)
        calls += known.family(declared)
    elif declared is not None:
        thought, declared_calls = read_template(declared)
    thought = thought if thought and thought.name else _find_reasoning(samples) or thought
    thinks = bool(thought and thought.name)
    thought = thought or known.THINK
    one, two = samples.calls(thought)
    if declared_calls:
        # Where both read the probe alike, ours goes first, since it streams arguments.
        calls += _rendered_calls(one, two) if one and _reads([declared_calls], one, 1) else []
        calls.append(declared_calls)
    reads_calls = True
    if not calls:
        calls += _rendered_calls(one, two) if one else _spaced(_hinted_calls(chat, traits), samples)
        reads_calls = bool(calls) or not (one or traits.shows_tools)
    for name in dict.fromkeys(form.name for form in calls):
        thought = replace(thought, headers=[*thought.headers, *known.HEADERS.get(name, ())])
    source = source or "the chat template" * bool(calls or thinks)
    return ReplyFormat(
        chat.tokenizer,
        thought,
        calls,
        thinks=thinks,
        source=source,
        sample=one or "",
        reads_calls=reads_calls,
    )


@dataclass(frozen=True, slots=True)
class _Samples:
    """What a template renders after a user's question."""

    chat: ChatEncoder
    traits: TemplateCapabilities

    def turn(self, *messages: dict[str, Any]) -> str:
        variables = {"add_generation_prompt": not messages, **self.traits.thinking(True)}
        chat = [probes.question(), *messages]
        text = self.traits.shown(self.chat, chat, self.traits.probe_tools, variables)
        return (text or "").rpartition(probes.QUESTION)[2]

    def reply(self, thought: ReasoningFormat, message: dict[str, Any]) -> str:
        """Only the part that the model would write, less its thought."""
        text = self.turn(message)
        markers = ReasoningMarkers(thought, Marks())
        start = common_start(text, self.turn())[0]
        splitter = ReasoningParser(markers, markers.start_after(text[:start]))
        parts = splitter.feed(text[start:]) + splitter.finish()
        answer = "".join(part for part in parts if not isinstance(part, Reasoning))
        # Some templates close a thought that they leave out, opening and all.
        closes = [close for close in thought.closes if answer.lstrip().startswith(str(close))]
        return (answer.partition(str(closes[0]))[2] if closes else answer) or text[start:]

    def calls(self, thought: ReasoningFormat) -> tuple[str | None, str | None]:
        """The markup of one call, and of two."""
        head, _, tail = self.reply(thought, probes.answer()).partition(ANSWER)

        def markup(count: int) -> str | None:
            text = self.reply(thought, probes.calling(count))
            text = text[common_start(text, head)[0] :]
            end = text.find(tail.strip(), max(text.rfind(probes.VALUE), 0)) if tail.strip() else -1
            text = (text[:end] if end > 0 else without_common_end(text, tail)).strip()
            return text if TOOL_NAMES[count - 1] in text and probes.VALUE in text else None

        return markup(1), markup(2)


def _find_reasoning(samples: _Samples) -> ReasoningFormat | None:
    answered = samples.turn(probes.answer(THOUGHT))
    source = samples.chat.source + answered
    form = next((f for f in known.THOUGHTS if any(hint in source for hint in f.hints)), None)
    called = samples.turn(probes.calling(1, THOUGHT))
    learnt = learn_reasoning(samples.turn(), answered, called)
    if form is None or (learnt and not _is_in(form, answered)):
        return learnt
    if learnt and learnt.closing.strip() == form.closing.strip() and not learnt.headers:
        form = replace(form, closing=learnt.closing, lead=learnt.lead)  # with this model's spacing
    wrapper = next((pair for pair in known.WRAPPERS if all(tag in source for tag in pair)), None)
    return replace(form, wrapper=wrapper)


def _is_in(form: ReasoningFormat, text: str) -> bool:
    return any(isinstance(close, str) and close in text for close in form.closes)


def _rendered_calls(one: str, two: str | None) -> list[CallFormat]:
    def fits(forms: Sequence[CallFormat]) -> bool:
        return _reads(forms, one, 1) and (two is None or _reads(forms, two, 2))

    form = next((form for form in known.CALLS if fits([form])), None)
    if form:
        return [form, *(other for other in known.family(form.name) if other != form)]
    forms = next(filter(fits, map(known.family, known.NAMES)), None)
    if forms:
        return forms
    form = learn_calls(one, two)
    if form and _reads([form], one, 1):
        return [form]
    # Some templates render Python calls more loosely than their models write them.
    return known.family("python") if one.startswith(f"[{TOOL_NAMES[0]}(") else []


def _hinted_calls(chat: ChatEncoder, traits: TemplateCapabilities) -> list[CallFormat]:
    """For a template that shows no past calls, and so at most mentions their markers."""
    vocabulary = chat.tokenizer.pretrained.get_added_vocab() if traits.shows_tools else {}
    for place in (chat.source, vocabulary):
        found = [form for form in known.CALLS if any(hint in place for hint in form.hints)]
        if found:
            families = [other for form in found for other in known.family(form.name)]
            return found + [f for n, f in enumerate(families) if f not in found + families[:n]]
    return []


def _spaced(forms: Sequence[CallFormat], samples: _Samples) -> list[CallFormat]:
    """Past calls get the line breaks of the template's own example. Without them, SmolLM3 does
    not answer from a result."""
    traits = samples.traits
    text = traits.shown(samples.chat, [probes.question()], traits.probe_tools) or ""
    return [
        replace(form, gap="\n") if form.close and f"{form.begin}\n{{" in text else form
        for form in forms
    ]


class _ProbeTools:
    allowed = TOOL_NAMES

    def parameters(self, name: str) -> Mapping[str, Any]:
        return {"properties": probes.PARAMETERS["properties"] | {"zqc": {"type": "object"}}}

    def is_checked(self, name: str) -> bool:
        return True

    def accepts(self, name: str, arguments: dict[str, Any]) -> bool:
        return name in self.allowed


def _reads(forms: Sequence[CallFormat | DeclaredCalls], text: str, count: int) -> bool:
    """Whether they find the probe's calls, and leave at most a token that ends the turn."""
    found: list[Output] = []
    readers = ReplyFormat(None, calls=forms).readers[: len(forms)]
    parser = ToolCallParser(readers, _ProbeTools(), Marks(), found.append)
    parser.feed(text)
    parser.finish()
    calls = [(c.name, literal(c.arguments)) for c in found[:count] if isinstance(c, ToolCall)]
    left = ATOM.findall("".join(map(str, found[count:])))
    is_clean = not left or (len(left) == 1 and left[0].startswith("<") and left[0][1] != "/")
    return is_clean and calls == [(name, ARGUMENTS) for name in TOOL_NAMES[:count]]
