"""A handler's arguments: checked where the pipeline is built, and resolved on each worker."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from apache_beam.io.filesystems import FileSystems

from ..config import load_settings, values
from ..config.files import decode_text
from ..config.load import ConfigFile
from ..config.variables import PREFIX
from ..errors import CogLLMError, InvalidConfig, SecretInPipeline
from ..llm import LLM
from ..system.credentials import secrets_in
from ..system.net import public_url, redact
from .protocol import EngineSpec

EnvVars = Mapping[str, str | Callable[[], str]]

_ONE_ENGINE = "A machine's workers always share one engine. Remove it."
_NO_DYNAMO = "Dynamo is not one of the engines. Remove it."
# The arguments of Beam's own handlers.
_ADVICE = {
    "model_name": "Name it `model`.",
    "chat_template_path": "Name it `chat_template`.",
    "vllm_server_kwargs": "Name it `engine_args`, and add engine='vllm'.",
    "large_model": _ONE_ENGINE,
    "model_copies": _ONE_ENGINE,
    "use_dynamo": _NO_DYNAMO,
    "dynamo_frontend_kwargs": _NO_DYNAMO,
}


@dataclass(frozen=True, slots=True)
class HandlerOptions:
    """What the caller wrote, and nothing more, since it is pickled into the pipeline."""

    arguments: dict[str, Any]
    config: ConfigFile
    chat_template: str | None
    env_vars: EnvVars

    def check(self) -> int:
        """Refuse what would fail on any machine. Returns `max_concurrency`, as far as is known."""
        for name in sorted(self.arguments.keys() & _ADVICE):
            raise InvalidConfig(f"This handler does not take {name}. {_ADVICE[name]}", name)
        settings = load_settings(self.arguments, config=False, environ={})
        for name, value in self.env_vars.items():
            if not (isinstance(value, str) or callable(value)):
                raise InvalidConfig(
                    f"{name} in env_vars must be text, or a function that gives it."
                )
            _refuse_secret(name, value, name)
        for name in self.arguments:
            _refuse_secret(name, getattr(settings, name), PREFIX + name.upper())
        return settings.max_concurrency

    def with_model(self, model: str) -> "HandlerOptions":
        return replace(self, arguments=self.arguments | {"model": model, "revision": None})

    def resolve(self) -> tuple[EngineSpec, dict[str, str]]:
        """Add this machine's environment and files. Returns the engine's environment too."""
        environ = dict(os.environ)
        for name, value in self.env_vars.items():
            environ[name] = value() if callable(value) else value
            if not isinstance(environ[name], str):
                raise InvalidConfig(f"The function for {name} in env_vars must return text.")
        settings = LLM(load_settings(self.arguments, config=self.config, environ=environ)).settings
        path = self.chat_template or str(settings.chat_template or "")
        template = _read_template(path) if path else None
        return EngineSpec(
            replace(settings, chat_template=None), template, public_url(path)
        ), environ


def template_path(value: object) -> str | None:
    """Return the path as text, since a `Path` would turn gs://bucket into gs:/bucket."""
    try:
        return None if value is None else os.path.expanduser(values.name(value))  # noqa: PTH111
    except ValueError:
        raise InvalidConfig("chat_template must be the path of a Jinja file.") from None


def _refuse_secret(name: str, value: object, variable: str) -> None:
    for found, _ in secrets_in(value, name):
        raise SecretInPipeline(
            f"{found} holds a secret, which the runner would store with the pipeline. Set "
            f"{variable} on the workers, or pass env_vars={{'{variable}': function}}, with a "
            "function that fetches it there.",
            found,
        )


def _read_template(path: str) -> str:
    name = public_url(path)
    if "{{" in path or "{%" in path:
        raise InvalidConfig("chat_template must be the path of a Jinja file, not its text.")
    try:
        with FileSystems.open(path) as file:
            text = decode_text(file.read(), name)
    except CogLLMError:
        raise
    except Exception as error:  # each file system has errors of its own
        raise InvalidConfig(
            f"Cannot read the chat template {name}: {redact(str(error)).rstrip('.')}. It must be "
            "somewhere that every worker can reach."
        ) from error
    if not text.strip():
        raise InvalidConfig(f"The chat template {name} is empty. Fill it, or name none.")
    return text
