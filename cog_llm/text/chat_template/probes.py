"""Made-up messages, whose words no template has of its own."""

from typing import Any

Message = dict[str, Any]
RESULT_ROLES = ("tool", "function", "ipython")

QUESTION = "zqquestion"
ANSWER = "zqanswer"
THOUGHT = "zqthought"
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


def tool(name: str) -> Message:
    function = {"name": name, "description": "zqpurpose", "parameters": PARAMETERS}
    return {"type": "function", "function": function}


TOOLS = [tool(name) for name in TOOL_NAMES]
LISTED = (TOOL_NAMES[0], "zqpurpose", "zqd")  # of the first tool: its name, use and last parameter


def question() -> Message:
    return {"role": "user", "content": QUESTION}


def answer(thought: str = "", content: str = ANSWER) -> Message:
    return {"role": "assistant", "content": content} | (
        {"reasoning_content": thought} if thought else {}
    )


def call(call_id: str, name: str, arguments: Any) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(count: int, thought: str = "") -> Message:
    calls = [call(CALL_IDS[n], TOOL_NAMES[n], ARGUMENTS) for n in range(count)]
    return answer(thought, "") | {"tool_calls": calls}
