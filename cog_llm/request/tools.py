"""The tools that a request offers, and its `tool_choice`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import InvalidArgument, brief
from ..limits import MAX_SCHEMA_BYTES, MAX_TOOLS, check_limit, json_size, text_size
from ..structured_output.validation import schema_violation

_NAME = re.compile(r"[\w.:-]{1,128}")
_MODES = ("auto", "none", "required")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Tools:
    """A request's checked tools, and which of them the reply may or must call."""

    functions: Mapping[str, dict[str, Any]]  # by name
    allowed: Sequence[str]  # those that the reply may call
    forced: bool
    parallel: bool
    is_named: bool = False  # the choice names the one function to call, once

    @classmethod
    def read(cls, tools: object, choice: object, parallel: bool) -> "Tools | None":
        """Check `tools` and `tool_choice` as a caller sent them. Return None without tools."""
        functions = _read_functions(tools)
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            functions, choice = _keep_allowed(functions, choice.get("allowed_tools", choice))
        if choice in ("auto", "none") and not functions:
            return None
        if choice in _MODES and functions:
            allowed = [] if choice == "none" else list(functions)
            return cls(functions, allowed, forced=choice == "required", parallel=parallel)
        match choice:
            case str(name) | [str(name)] | {"function": {"name": str(name)}} if name in functions:
                return cls(functions, [name], forced=True, parallel=parallel, is_named=True)
        raise InvalidArgument(
            "tool_choice must be 'auto', 'none', or else 'required' or a function's name, with "
            "that function in `tools`.",
            "tool_choice",
        )

    def for_template(self) -> list[dict[str, Any]]:
        """Return the tools in the form that chat templates take, which is OpenAI's."""
        return [{"type": "function", "function": item} for item in self.functions.values()]

    def as_openai(self) -> dict[str, Any]:
        """Return the fields of a chat completion request that ask for the same."""
        fields: dict[str, Any] = {"tools": self.for_template()}
        if self.is_named:
            fields["tool_choice"] = {"type": "function", "function": {"name": self.allowed[0]}}
        elif self.forced:
            fields["tool_choice"] = "required"
        else:
            fields["tool_choice"] = "auto" if self.allowed else "none"
        if not self.parallel:
            fields["parallel_tool_calls"] = False
        return fields

    def accepts(self, name: str, arguments: dict[str, Any]) -> bool:
        """Say whether the reply may make this call."""
        if self.is_checked(name):
            return schema_violation(arguments, self.parameters(name)) is None
        return name in self.allowed

    def is_checked(self, name: str) -> bool:
        """Say whether a call must fit its schema to be accepted. A forced one is checked later."""
        return name in self.allowed and not self.forced and self.is_strict(name)

    def is_strict(self, name: str) -> bool:
        return bool(self.functions[name].get("strict"))

    def parameters(self, name: str) -> dict[str, Any]:
        """Return the schema of a tool's arguments. An unknown tool takes none."""
        schema = self.functions.get(name, {}).get("parameters") or _NO_PARAMETERS
        return {"type": "object"} | schema


def _keep_allowed(functions: dict[str, Any], choice: object) -> tuple[dict[str, Any], str]:
    """Return the functions that `allowed_tools` lists, and its mode.

    Nothing could keep a free reply from calling the other tools, so they are not shown.
    """
    if isinstance(choice, dict) and isinstance(choice.get("tools"), list):
        names = [_name_of(tool) for tool in choice["tools"]]
        mode = choice.get("mode", "auto")
        if mode in ("auto", "required") and all(name in functions for name in names):
            return {name: item for name, item in functions.items() if name in names}, mode
    raise InvalidArgument(
        "allowed_tools needs a mode, 'auto' or 'required', and a list of functions from `tools`.",
        "tool_choice",
    )


def _name_of(tool: object) -> str | None:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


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
        if not _is_function_tool(tool):
            raise InvalidArgument(
                f'tools[{index}] must look like {{"type": "function", "function": {{"name": '
                '"get_time", "parameters": {...}}}.',
                "tools",
            )
        name = tool["function"]["name"]
        if name in functions:
            raise InvalidArgument(f"Two tools are named {brief(name)}. Rename one.", "tools")
        functions[name] = tool["function"]
    return functions


def _is_function_tool(tool: object) -> bool:
    if not isinstance(tool, dict) or not isinstance(tool.get("function"), dict):
        return False
    has_name = _NAME.fullmatch(_name_of(tool) or "") is not None
    has_schema = isinstance(tool["function"].get("parameters") or {}, dict)
    return tool.get("type", "function") == "function" and has_name and has_schema
