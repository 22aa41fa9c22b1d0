"""Chat templates in the style of each model family, and replies as its models write them."""

from dataclasses import dataclass

PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"type": "string"},
        "days": {"type": "integer"},
        "units": {"type": "array", "items": {"type": "string"}},
    },
}
TIDE = [{"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}]

JSON = "{{ a | tojson }}"
PLAIN = "{{ v if v is string else v | tojson }}"
OBJECT = '{"name": "{{ n }}", "arguments": ' + JSON + "}"
COMMA = "{% if not loop.last %}, {% endif %}"
KEYWORDS = "{% for k, v in a.items() %}{{ k }}={{ v | tojson }}" + COMMA + "{% endfor %}"
_GEMMA = (
    '{% macro g(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v.items() %}{{ k }}:{{ g(x) }}" + COMMA + "{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ g(x) }}" + COMMA + "{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def each_argument(markup):
    return "{% for k, v in a.items() %}" + markup + "{% endfor %}"


def template(call="", before="", after="", reasoning=("", ""), answer=("", ""), opening=""):
    """A ChatML template. In `call`, n is the name and a the arguments."""
    source = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    source += "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    if any(reasoning):
        shown = "{{ m.reasoning_content }}".join(reasoning)
        source += "{% if m.reasoning_content %}" + shown + "{% endif %}"
    source += "{% if m.role == 'assistant' and m.content %}" + "{{ m.content }}".join(answer)
    source += "{% else %}{{ m.content }}{% endif %}"
    if call:
        source += "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}"
        source += "{% set n, a = c.function.name, c.function.arguments %}" + call
        source += "{% endfor %}" + after + "{% endif %}"
    source += "<|im_end|>{% endfor %}"
    source += "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    return _GEMMA + source.replace("\n", "{{ '\\n' }}")


@dataclass(frozen=True)
class Family:
    """A chat template, and the parts of a reply as its model writes them."""

    format: str
    template: str
    call: str  # of tide, with PORT for its first argument
    specials: str = ""
    reasoning: str = "<think>\nHm.\n</think>\n\n"
    answer: str = "Four metres."
    escapes: bool = True

    @property
    def tokens(self):
        return self.specials.split()


ARGUMENTS = '{"port": "PORT", "days": 2, "units": ["m"]}'
_CALLED = '{"name": "tide", "arguments": ' + ARGUMENTS + "}"
_THINK = ("<think>\n", "\n</think>\n\n")
_DEEPSEEK = "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜>"
_DEEPSEEK += " <｜tool▁call▁end｜> <｜tool▁calls▁end｜>"
_CALLS, _CALL, _SEP, _END, _ENDS = _DEEPSEEK.split()
_KIMI = "<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>"
_KIMI += "<|tool_call_end|>", "<|tool_calls_section_end|>"
_HARMONY = template(
    " to=functions.{{ n }}<|channel|>commentary json<|message|>" + JSON + "<|call|>",
    reasoning=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    answer=("<|channel|>final<|message|>", ""),
)
_HARMONY_REPLY = {
    "specials": "<|channel|> <|message|> <|start|> <|end|> <|call|> <|constrain|>",
    "reasoning": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
    "answer": "<|channel|>final<|message|>Four metres.",
}

FAMILIES = {
    "hermes": Family(
        "hermes",
        template(f"<tool_call>\n{OBJECT}\n</tool_call>", reasoning=_THINK),
        f"<tool_call>\n{_CALLED}\n</tool_call>",
        "<tool_call> </tool_call> <think> </think>",
    ),
    "qwen-xml": Family(
        "qwen-xml",
        template(
            "<tool_call>\n<function={{ n }}>\n"
            + each_argument("<parameter={{ k }}>\n" + PLAIN + "\n</parameter>\n")
            + "</function>\n</tool_call>",
            reasoning=_THINK,
        ),
        "<tool_call>\n<function=tide>\n<parameter=port>\nPORT\n</parameter>\n<parameter=days>\n2\n"
        '</parameter>\n<parameter=units>\n["m"]\n</parameter>\n</function>\n</tool_call>',
        "<tool_call> </tool_call>",
        escapes=False,
    ),
    "glm": Family(
        "glm",
        template(
            "<tool_call>{{ n }}"
            + each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + PLAIN + "</arg_value>")
            + "</tool_call>"
        ),
        "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>PORT</arg_value>\n<arg_key>days"
        '</arg_key><arg_value>2</arg_value><arg_key>units</arg_key><arg_value>["m"]</arg_value>\n'
        "</tool_call>",
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        escapes=False,
    ),
    "mistral-list": Family(
        "mistral",
        template(OBJECT + COMMA, "[TOOL_CALLS][", "]"),
        f"[TOOL_CALLS] [{_CALLED}]",
        "[TOOL_CALLS]",
    ),
    "mistral-args": Family(
        "mistral",
        template("[TOOL_CALLS]{{ n }}[ARGS]" + JSON, reasoning=("[THINK]", "[/THINK]")),
        f"[TOOL_CALLS]tide[ARGS]{ARGUMENTS}",
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        reasoning="[THINK]Hm.[/THINK]",
    ),
    "mistral-ids": Family(
        "mistral",
        template("[TOOL_CALLS]{{ n }}[CALL_ID]{{ c.id }}[ARGS]" + JSON),
        f"[TOOL_CALLS]tide[CALL_ID]a1B2c3D4e[ARGS]{ARGUMENTS}",
        "[TOOL_CALLS] [ARGS] [CALL_ID]",
    ),
    "llama3": Family(
        "llama3-json",
        template(OBJECT.replace("arguments", "parameters")),
        "<|python_tag|>" + _CALLED.replace("arguments", "parameters"),
        "<|python_tag|>",
    ),
    "python": Family(
        "python",
        template("{{ n }}(" + KEYWORDS + ")" + COMMA, "[", "]"),
        "[tide(port=\"PORT\", days='2', units=['m',])]",
    ),
    "lfm": Family(
        "python",
        "{# <|tool_list_start|> #}" + template(),
        '<|tool_call_start|>[tide(port="PORT", days=2, units=["m"])]<|tool_call_end|>',
        "<|tool_call_start|> <|tool_call_end|>",
    ),
    "deepseek-v3": Family(
        "deepseek",
        template(f"{_CALL}function{_SEP}{{{{ n }}}}\n```json\n{JSON}\n```{_END}", _CALLS, _ENDS),
        f"{_CALLS}{_CALL}function{_SEP}tide\n```json\n{ARGUMENTS}\n```{_END}{_ENDS}",
        _DEEPSEEK,
    ),
    "deepseek-v3.1": Family(
        "deepseek",
        template(f"{_CALL}{{{{ n }}}}{_SEP}{JSON}{_END}", _CALLS, _ENDS, opening="<think>"),
        f"{_CALLS}{_CALL}tide{_SEP}{ARGUMENTS}{_END}{_ENDS}",
        _DEEPSEEK,
        reasoning="Hm.</think>",
    ),
    "deepseek-v3.2": Family(
        "deepseek-dsml",
        template(
            '<｜DSML｜invoke name="{{ n }}">'
            + each_argument(
                '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
                + PLAIN
                + "</｜DSML｜parameter>"
            )
            + "</｜DSML｜invoke>",
            "<｜DSML｜function_calls>",
            "</｜DSML｜function_calls>",
        ),
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="tide">\n'
        '<｜DSML｜parameter name="port" string="true">PORT</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="units" string="false">["m"]</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
        "｜DSML｜",
        escapes=False,
    ),
    "kimi": Family(
        "kimi",
        template(_KIMI[1] + "{{ c.id }}" + _KIMI[2] + JSON + _KIMI[3], _KIMI[0], _KIMI[4]),
        "{}{}functions.tide:0{}{}{}{}".format(*_KIMI[:3], ARGUMENTS, *_KIMI[3:]),
        " ".join(_KIMI),
    ),
    "gemma-4": Family(
        "gemma-4",
        template(
            "<|tool_call>call:{{ n }}{{ g(a) }}<tool_call|>",
            reasoning=("<|channel>thought\n", "<channel|>"),
        ),
        '<|tool_call>call:tide{port:<|"|>PORT<|"|>,days:2,units:[<|"|>m<|"|>]}<tool_call|>',
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
        reasoning="<|channel>thought\nHm.\n<channel|>",
        escapes=False,
    ),
    "cohere": Family(
        "cohere",
        template(
            '{"tool_call_id": "0", "tool_name": "{{ n }}", "parameters": ' + JSON + "}" + COMMA,
            "<|START_ACTION|>[",
            "]<|END_ACTION|>",
            reasoning=("<|START_THINKING|>", "<|END_THINKING|>"),
            answer=("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
        ),
        '<|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "tide", "parameters": '
        + ARGUMENTS
        + "}\n]<|END_ACTION|>",
        " ".join(
            f"<|{e}_{p}|>" for e in ("START", "END") for p in ("ACTION", "THINKING", "RESPONSE")
        ),
        reasoning="<|START_THINKING|>Hm.<|END_THINKING|>",
        answer="<|START_RESPONSE|>Four metres.<|END_RESPONSE|>",
    ),
    "gpt-oss": Family(
        "gpt-oss",
        _HARMONY,
        f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        **_HARMONY_REPLY,
    ),
    "gpt-oss-role": Family(
        "gpt-oss",
        _HARMONY,
        f" to=functions.tide<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
        **_HARMONY_REPLY,
    ),
    "olmo": Family(
        "olmo",
        template("{{ n }}(" + KEYWORDS + ")\n", "<function_calls>", "</function_calls>"),
        '<function_calls>tide(port="PORT", days=2, units=["m"])</function_calls>',
    ),
    "new-lines": Family(
        "learnt", template(OBJECT + "\n", "<calls>\n", "</calls>"), f"<calls>\n{_CALLED}\n</calls>"
    ),
    "new-object": Family(
        "learnt",
        template(
            '{"{{ n }}": ' + JSON + "}" + COMMA, "<|use|>[", "]<|used|>", ("<mull>", "</mull>")
        ),
        '<|use|>[{"tide": ' + ARGUMENTS + "}]<|used|>",
        "<|use|> <|used|> <mull> </mull>",
        reasoning="<mull>Hm.</mull>",
    ),
    "new-named": Family(
        "learnt",
        template("<|run|>{{ c.id }}<|as|>{{ n }}<|with|>" + JSON + "<|ran|>"),
        f"<|run|>call_77<|as|>tide<|with|>{ARGUMENTS}<|ran|>",
        "<|run|> <|as|> <|with|> <|ran|>",
    ),
    "new-tags": Family(
        "learnt",
        template(
            '<do what="{{ n }}">'
            + each_argument('<set key="{{ k }}">' + PLAIN + "</set>")
            + "</do>",
            "<work>",
            "</work>",
        ),
        '<work><do what="tide"><set key="port">PORT</set>\n<set key="days">2</set>'
        '<set key="units">["m"]</set></do></work>',
        escapes=False,
    ),
}
