"""Keeping secrets out of a project's config, which whoever pulls its image can read."""

from collections.abc import Iterator

from ...config import Settings
from ...system.credentials import has_password, is_signed, secrets_in

_FOR_WEIGHTS = (
    "Use an address that needs none, or put the weights in the project's folder, or set "
    "COG_WEIGHTS where the container runs."
)
_ON_PURPOSE = "To publish a signed URL on purpose, give `init` --allow-signed-url."


def secrets_in_config(settings: Settings, *, allow_signed: bool = False) -> Iterator[str]:
    """Yield a sentence for each secret, with the ways to do without it."""
    weights = {name: getattr(settings, name) for name in ("model", "tokenizer", "lora")}
    weights |= {f"{name} in loras": place for name, place in settings.loras.items()}
    for name, place in weights.items():
        if place and has_password(place):
            yield _sentence(name, "a password", _FOR_WEIGHTS)
        elif place and is_signed(place) and not allow_signed:
            yield _sentence(name, "a signature or a token", f"{_FOR_WEIGHTS} {_ON_PURPOSE}")
    if any(has_password(url) or is_signed(url) for url in settings.engine_urls):
        ways = _at_run_time("COG_LLM_ENGINE_API_KEY or COG_LLM_ENGINE_URL")
        yield _sentence("engine_url", "a key or a password", ways)
    for name, _ in secrets_in(settings.engine_args):
        ways = _at_run_time("HF_TOKEN or COG_LLM_ENGINE_ARGS")
        yield _sentence(f"{name} in engine_args", "a secret", ways)
    if settings.api_key:
        yield _sentence("api_key", "a key", _at_run_time("COG_LLM_API_KEY"))


def _at_run_time(variables: str) -> str:
    return f"Leave it out, and set {variables} where the container runs."


def _sentence(name: str, what: str, ways: str) -> str:
    return f"{name} has {what}, and an image's config is no place for one. {ways}"
