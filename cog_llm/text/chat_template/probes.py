"""Made-up messages to try a template with. No template has their words of its own."""

from typing import Any

Message = dict[str, Any]
RESULT_ROLES = ("tool", "function", "ipython")

QUESTION = "zqquestion"
ANSWER = "zqanswer"
REASONING = "zqthought"
VALUE = "zqvalue"
TOOL_NAMES = ("zqfirst", "zqsecond")
CALL_IDS = ("zqcallid1", "zqcallid2")  # of nine characters, which every template takes
# The keys are in order, since some templates sort them.
ARGUMENTS = {"zqa": VALUE, "zqb": 7319, "zqc": {"zqk": [True, "zqitem"]}, "zqd": "zqlast"}
# The object is left out, since some templates cannot describe one.
_TYPES = {"zqa": "string", "zqb": "integer", "zqd": "string"}
PARAMETERS: dict[str, Any] = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "A value."} for key, kind in _TYPES.items()},
    "required": list(_TYPES),
}
TOOLS: list[Message] = [
    {
        "type": "function",
        "function": {"name": name, "description": "zqpurpose", "parameters": PARAMETERS},
    }
    for name in TOOL_NAMES
]
# The first tool's name, description and last parameter.
TOOL_WORDS = (TOOL_NAMES[0], "zqpurpose", "zqd")


def question() -> Message:
    return {"role": "user", "content": QUESTION}


def answer(reasoning: str = "", content: str = ANSWER) -> Message:
    message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    return message


def call(call_id: str, name: str, arguments: Any) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(count: int, reasoning: str = "") -> Message:
    """Return an assistant's message that makes one or two calls."""
    calls = [call(CALL_IDS[n], TOOL_NAMES[n], ARGUMENTS) for n in range(count)]
    return answer(reasoning, "") | {"tool_calls": calls}
