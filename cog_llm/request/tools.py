"""The tools that a request offers: checking them, describing them, and forcing a call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import InvalidArgument, brief
from ..limits import MAX_SCHEMA_BYTES, MAX_TOOLS, check_limit, json_size, text_size
from ..structured_output.validation import violation

_NAME = re.compile(r"[\w.:-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Tools:
    functions: Mapping[str, dict[str, Any]]  # by name
    allowed: Sequence[str]  # those that the reply may call
    forced: bool
    parallel: bool
    is_named: bool = False  # the choice names the one function to call, once

    @classmethod
    def read(cls, tools: object, choice: object, parallel: bool) -> "Tools | None":
        functions = _read_functions(tools)
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            functions, choice = _narrowed(functions, choice.get("allowed_tools", choice))
        if isinstance(choice, dict) and isinstance(function := choice.get("function"), dict):
            choice = [function.get("name")]
        elif isinstance(choice, str) and choice not in ("auto", "none", "required"):
            choice = [choice]
        if choice in ("auto", "none") or (choice == "required" and functions):
            allowed = [] if choice == "none" else list(functions)
            return cls(functions, allowed, choice == "required", parallel) if functions else None
        if isinstance(choice, list) and len(choice) == 1 and choice[0] in list(functions):
            return cls(functions, choice, True, parallel, is_named=True)
        raise InvalidArgument(
            "tool_choice must be 'auto', 'none', or else 'required' or a function's name, with "
            "that function in `tools`.",
            "tool_choice",
        )

    def for_template(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": item} for item in self.functions.values()]

    def as_openai(self) -> dict[str, Any]:
        choice: Any = "required" if self.forced else "auto" if self.allowed else "none"
        if self.is_named:
            choice = {"type": "function", "function": {"name": self.allowed[0]}}
        serial = {} if self.parallel else {"parallel_tool_calls": False}
        return {"tools": self.for_template(), "tool_choice": choice, **serial}

    def accepts(self, name: str, arguments: dict[str, Any]) -> bool:
        """A call that the model chose freely is held to its schema if the tool says `strict`."""
        if self.is_checked(name):
            return violation(arguments, self.parameters(name)) is None
        return name in self.allowed

    def is_checked(self, name: str) -> bool:
        return name in self.allowed and not self.forced and bool(self.functions[name].get("strict"))

    def parameters(self, name: str) -> dict[str, Any]:
        return {"type": "object"} | (
            self.functions.get(name, {}).get("parameters") or _NO_PARAMETERS
        )


def _narrowed(functions: dict[str, Any], choice: object) -> tuple[dict[str, Any], str]:
    """Nothing could keep a free reply from calling the other tools, so they are not shown."""
    if isinstance(choice, dict) and isinstance(listed := choice.get("tools"), list):
        named = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in listed]
        names = [item.get("name") if isinstance(item, dict) else None for item in named]
        mode = choice.get("mode", "auto")
        if mode in ("auto", "required") and all(name in list(functions) for name in names):
            return {name: item for name, item in functions.items() if name in names}, mode
    raise InvalidArgument(
        "allowed_tools needs a mode, 'auto' or 'required', and a list of functions from `tools`.",
        "tool_choice",
    )


def _from_text(text: str) -> object:
    check_limit("tools", text_size("tools", text), MAX_SCHEMA_BYTES, "bytes")
    try:
        return json.loads(text) if text.strip() else []  # a web form sends a field left alone
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(
            f"tools must be a list or its JSON text, not {brief(text)} ({error}).", "tools"
        ) from None


def _read_functions(tools: object) -> dict[str, dict[str, Any]]:
    if isinstance(tools, str):
        tools = _from_text(tools)
    if not isinstance(tools, list | tuple):
        raise InvalidArgument(f"tools must be a list, not {brief(tools)}.", "tools")
    check_limit("tools", len(tools), MAX_TOOLS, "items")
    check_limit("tools", json_size("tools", tools), MAX_SCHEMA_BYTES, "bytes")
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = tool.get("function") if isinstance(tool, dict) else None
        if not (
            isinstance(function, dict)
            and tool.get("type", "function") == "function"
            and isinstance(name := function.get("name"), str)
            and _NAME.fullmatch(name)
            and isinstance(function.get("parameters") or {}, dict)
        ):
            raise InvalidArgument(
                f'tools[{index}] must look like {{"type": "function", "function": {{"name": '
                '"get_time", "parameters": {...}}}.',
                "tools",
            )
        if name in functions:
            raise InvalidArgument(f"Two tools are named {brief(name)}. Rename one.", "tools")
        functions[name] = function
    return functions
