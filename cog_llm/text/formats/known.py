"""The formats of model families, with the variants that their models write."""

from dataclasses import replace

from ..markers import Pattern
from ..reasoning import ReasoningFormat
from ..tool_parser.format import ANYTHING, WORD, CallFormat, Tags


def _tags(name: str, opener: str, closer: str, lead: str = "", *hints: str) -> ReasoningFormat:
    """Describe reasoning that is between two tags."""
    return ReasoningFormat(name, [opener], [closer], closer, lead, hints=(opener, *hints))


THINK = replace(_tags("think", "<think>", "</think>", "\n\n", "</think>"), closing="\n</think>")
_ASSISTANT = "<|start|>assistant"
_COHERE = replace(
    _tags("cohere", "<|START_THINKING|>", "<|END_THINKING|>"),
    headers=["<|START_RESPONSE|>", "<|START_TEXT|>"],
    footers=["<|END_RESPONSE|>", "<|END_TEXT|>"],
)

# The first whose hint is in a chat template is taken.
REASONING = [
    ReasoningFormat(
        "gpt-oss",
        ["<|channel|>analysis<|message|>"],
        ["<|end|>"],
        closing="<|end|>" + _ASSISTANT,
        lead="<|channel|>final<|message|>",
        headers=[
            _ASSISTANT,
            Pattern(r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|> ?\w+)?<\|message\|>"),
        ],
        footers=["<|end|>", "<|return|>"],
        hints=["<|channel|>analysis", "<|channel|>final"],
    ),
    ReasoningFormat(
        "muse",
        ["to=self<|message|>"],
        ["<|eom|>"],
        closing="<|eom|>" + _ASSISTANT,
        lead=" to=user<|message|>",
        headers=[_ASSISTANT, "to=user<|message|>"],
        footers=["<|eom|>"],
        hints=["to=self<|message|>"],
    ),
    replace(_tags("gemma-4", "<|channel>thought", "<channel|>"), closing="\n<channel|>"),
    replace(_COHERE, lead="<|START_RESPONSE|>", hints=["<|START_RESPONSE|>"]),
    replace(_COHERE, lead="<|START_TEXT|>", hints=["<|START_TEXT|>"]),
    _tags("mistral", "[THINK]", "[/THINK]"),
    _tags("seed", "<seed:think>", "</seed:think>", "\n", "seed:think"),
    _tags("apertus", "<|inner_prefix|>", "<|inner_suffix|>"),
    _tags("kimi-vl", "◁think▷", "◁/think▷"),
    _tags("exaone", "<thought>", "</thought>", "\n\n"),
    ReasoningFormat(
        "apriel",
        ["Here are my reasoning steps:"],
        ["[BEGIN FINAL RESPONSE]"],
        closing="\n[BEGIN FINAL RESPONSE]",
        lead="\n",
        footers=["[END FINAL RESPONSE]"],
        hints=["[BEGIN FINAL RESPONSE]"],
    ),
    THINK,
]
# Some families also put the answer in tags.
WRAPPERS = [("<response>", "</response>"), ("<answer>", "</answer>")]
# Markup that a family has before an answer, though it never thinks.
HEADERS = {"functionary-3.2": [Pattern(r"(?:>>>)?all\n")]}


def _listed(name: str, begin: str, end: str = "", *hints: str) -> CallFormat:
    """Describe calls that are a JSON list of objects."""
    return CallFormat(name, begin + "[", next=", ", end="]" + end, hints=hints)


def _python(name: str, begin: str, end: str = "", *hints: str) -> CallFormat:
    """Describe calls that are a Python list, as in `[tide(days=2)]`."""
    return replace(_listed(name, begin, end, *hints), arguments="python")


def _named(name: str, begin: str, middle: str, close: str = "", *hints: str) -> CallFormat:
    """Describe a call that is its name, followed by JSON arguments."""
    return CallFormat(name, begin, close, middle=middle, arguments="json", hints=hints)


def _in_section(form: CallFormat, begin: str, end: str) -> CallFormat:
    """Put one pair of markers around all the calls."""
    return replace(form, begin=begin + form.begin, next=form.begin, end=end)


def _deepseek(begin: str, middle: str, close: str) -> CallFormat:
    begin = "<｜tool▁call▁begin｜>" + begin
    call = _named("deepseek", begin, middle, close + "<｜tool▁call▁end｜>", "<｜tool▁sep｜>")
    return _in_section(call, "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")


def _dsml(section: str) -> CallFormat:
    tags = Tags(
        '\n<｜DSML｜parameter name="', f'" string="{WORD}">', "</｜DSML｜parameter>", "true"
    )
    call = CallFormat(
        "deepseek-dsml",
        '\n<｜DSML｜invoke name="',
        "\n</｜DSML｜invoke>",
        middle='">',
        arguments=tags,
    )
    return _in_section(call, f"<｜DSML｜{section}>", f"\n</｜DSML｜{section}>")


def _xml(name: str, tag: str, *hints: str) -> CallFormat:
    tags = Tags("\n<parameter=", ">\n", "\n</parameter>")
    begin = f"<{tag}>\n" if tag else ""
    close = f"\n</{tag}>" if tag else ""
    return CallFormat(
        name, f"{begin}<function=", f"\n</function>{close}", middle=">", arguments=tags, hints=hints
    )


_GLM = Tags("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>")
_KIMI = _named(
    "kimi",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_call_argument_begin|>",
)
_GEMMA = CallFormat("gemma-4", "<|tool_call>call:", "<tool_call|>", arguments="bare keys")
HERMES = CallFormat("hermes", "<tool_call>", "</tool_call>", hints=["<tool_call>"])
BARE_JSON = CallFormat("llama3-json", "")

# Formats of one name are looked for together.
CALLS = [
    _xml("qwen-xml", "tool_call", "<parameter="),
    replace(_xml("qwen-xml", ""), end="</tool_call>"),
    _xml("seed-xml", "seed:tool_call"),
    CallFormat("glm", "<tool_call>", "\n</tool_call>", arguments=_GLM, hints=["<arg_key>"]),
    HERMES,
    _listed("mistral", "[TOOL_CALLS]", "", "[TOOL_CALLS]"),
    _named("mistral", "[TOOL_CALLS]", "[ARGS]"),
    _named("mistral", "[TOOL_CALLS]", f"[CALL_ID]{WORD}[ARGS]"),
    _named("mistral", "[TOOL_CALLS]", ""),
    BARE_JSON,
    CallFormat("llama3-json", "<|python_tag|>", hints=["<|python_tag|>"]),
    _python("python", ""),
    _python("python", "<|python_start|>", "<|python_end|>", "<|python_start|>"),
    replace(
        _python("python", "<|tool_call_start|>", "<|tool_call_end|>"),
        hints=["<|tool_call_start|>", "<|tool_list_start|>", "List of tools: ["],
    ),
    CallFormat("olmo", "<function_calls>", "", "\n", "</function_calls>", arguments="python"),
    _deepseek("", "<｜tool▁sep｜>", ""),
    _deepseek("function<｜tool▁sep｜>", "\n```json\n", "\n```"),
    _dsml("function_calls"),
    _dsml("tool_calls"),
    _in_section(_KIMI, "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    replace(_GEMMA, quote='<|"|>', end="<|tool_response>", hints=["<|tool_call>"]),
    replace(
        _GEMMA,
        name="function-gemma",
        begin="<start_function_call>call:",
        close="<end_function_call>",
        quote="<escape>",
    ),
    _listed("cohere", "<|START_ACTION|>", "<|END_ACTION|>", "<|START_ACTION|>"),
    _listed("command-r", "Action:\n```json\n", "\n```"),
    _named("gpt-oss", " to=functions.", f"{ANYTHING}<|message|>", "<|call|>"),
    _named("gpt-oss", f"<|channel|>{WORD} to=functions.", f"{ANYTHING}<|message|>", "<|call|>"),
    _named("gpt-oss", " to=functions.", "", "<|call|>"),  # once a plain header has been taken out
    _listed("granite", "<|tool_call|>", "", "<|tool_call|>"),
    _listed("phi-4", "<|tool_call|>", "<|/tool_call|>", "<|/tool|>"),
    _listed("functools", "functools", "", "functools[", "<|/tool|>"),
    _listed("json-list", ""),
    _named("functionary-3.1", "<function=", ">", "</function>"),
    _named("functionary-3.2", ">>>", "\n"),
    _named("functionary-3.2", "", "\n"),
]
NAMES = list(dict.fromkeys([form.name for form in CALLS] + [form.name for form in REASONING]))


def family(name: str) -> list[CallFormat]:
    """Return all the variants of the call format with this name."""
    return [form for form in CALLS if form.name == name]
