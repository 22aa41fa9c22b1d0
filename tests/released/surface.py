"""Lists what a program can depend on, a fact to a line, using only the public surface.

At a release, `python -m tests.released.surface > tests/released/surface.txt` adds what is new.
"""

import importlib
import inspect
import re
import tempfile
from pathlib import Path

import httpx

from tests.support.processes import Server, run_cli
from tests.support.tiny_tokenizer import write_model

MODULES = ["cog_llm", "cog_llm.errors", "cog_llm.beam"]
MODULES += ["predict", "sse", "utils", "triton_config_generator"]
_PROTOCOLS = re.compile(r"__(init|call|a?enter|a?exit|a?iter|a?next|str)__|[a-z].*")


def _is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in MODULES


def _parameters(name, function):
    for place, item in enumerate(inspect.signature(function).parameters.values()):
        if item.name == "self":
            continue
        if item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD):
            yield f"{name} takes {item.kind.name}"
            continue
        yield f"{name} takes {item.name}"
        if item.kind is not item.KEYWORD_ONLY:
            yield f"{name} takes {item.name} at {place}"
        if isinstance(item.default, str | int | float | None):
            yield f"{name} defaults {item.name} to {item.default!r}"
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        yield f"{name} is async"


def _members(name, kind):
    yield from (
        f"{name} is a {base.__name__}" for base in kind.__mro__[1:-1] if base is not BaseException
    )
    if issubclass(kind, Exception):
        yield f"{name} has the code {getattr(kind, 'code', '')!r}"
        return
    for base in filter(_is_ours, kind.__mro__):
        for member in filter(_PROTOCOLS.fullmatch, vars(base)):
            yield f"{name}.{member}"
            if inspect.isfunction(value := getattr(kind, member)):
                yield from _parameters(f"{name}.{member}", value)


def python():
    for module in map(importlib.import_module, MODULES):
        own = [n for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__]
        for member in getattr(module, "__all__", [n for n in own if not n.startswith("_")]):
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            yield name
            if inspect.isclass(value):
                yield from _members(name, value)
            elif inspect.isfunction(value):
                yield from _parameters(name, value)


def commands():
    for command in re.findall(r"^    (\w+) ", run_cli("--help").stdout, re.MULTILINE):
        for line in re.findall(r"^  (-.*?)(?:  |$)", run_cli(command, "-h").stdout, re.MULTILINE):
            yield from (f"cog-llm {command} {flag}" for flag in re.findall(r"(?<!\S)-[\w-]+", line))


def _document(url, label):
    document = httpx.get(f"{url}/openapi.json", trust_env=False).json()
    for path, methods in document["paths"].items():
        yield from (f"{label} {method.upper()} {path}" for method in methods)
    return document["components"]["schemas"]


def servers(model):
    with Server("--model", model) as server:
        schemas = yield from _document(server.url, "http")
        metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
    yield from (f"metric {name}" for name in re.findall(r"^# TYPE (.*)", metrics, re.MULTILINE))
    for name in ("ChatBody", "CompletionBody", "RulerBody"):
        yield from (f"http {name}.{field}" for field in schemas[name]["properties"])
    with Server("--model", model, "--api", "cog") as server:
        schemas = yield from _document(server.url, "cog")
    for name, schema in schemas["Input"]["properties"].items():
        facts = {key: schema.get(key) for key in ("type", "default", "minimum", "maximum")}
        for member in [schema, *schema.get("anyOf", ())]:  # a union takes what its members do
            yield f"cog input {name} {facts | {'type': member.get('type')}}"


def facts(model):
    return {*python(), *commands(), *servers(model)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(*sorted(facts(write_model(Path(folder)))), sep="\n")
