"""What `cog build` learns from a predictor's source text, which it reads without running it."""

import ast
import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import cog

Definition = ast.FunctionDef | ast.AsyncFunctionDef


def can_stream(run: Callable[..., Any]) -> bool:
    """Say whether `run` is decorated with `@cog.streaming`, which leaves no mark at run time."""
    found = _find_definition(run)
    if not found:
        return False
    function, _ = found
    for decorator in function.decorator_list:
        first, *rest = ast.unparse(getattr(decorator, "func", decorator)).split(".")
        if rest == ["streaming"] or inspect.unwrap(run).__globals__.get(first) is cog.streaming:
            return True
    return False


def misread_defaults(run: Callable[..., Any]) -> Iterator[str]:
    """Yield the inputs whose defaults Cog would not read as Python does."""
    found = _find_definition(run)
    if not found:
        return
    function, source = found
    assignments = [node for node in ast.parse(source).body if isinstance(node, ast.Assign)]
    constants = {ast.unparse(node.targets[0]): node.value for node in assignments}
    arguments = function.args
    for parameter, node in zip(
        reversed(arguments.args), reversed(arguments.defaults), strict=False
    ):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Input"):
            stated = [*node.args, *(k.value for k in node.keywords if k.arg == "default")]
            node = stated[0] if stated else ast.Constant(None)
        elif isinstance(node, ast.Attribute | ast.Call):
            continue  # an `Input` that a class of the file keeps
        if not _is_plain_literal(constants.get(ast.unparse(node), node), source):
            yield parameter.arg


def _is_plain_literal(node: ast.expr, source: str) -> bool:
    """Say whether this is a literal, and if it is text, one without escapes or joined pieces."""
    try:
        value = ast.literal_eval(node)
    except (ValueError, TypeError):
        return False
    return not isinstance(value, str) or value in str(ast.get_source_segment(source, node))


def _find_definition(run: Callable[..., Any]) -> tuple[Definition, str] | None:
    """Return the function's syntax tree and the text of its file, if that can be read."""
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        function = inspect.unwrap(run)
        source = "".join(inspect.findsource(function)[0])
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, Definition):
                first_lines = [part.lineno for part in (node, *node.decorator_list)]
                if function.__code__.co_firstlineno in first_lines:
                    return node, source
    return None
