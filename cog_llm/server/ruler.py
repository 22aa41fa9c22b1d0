"""The dialect of NVIDIA's RULER benchmark: https://github.com/NVIDIA/RULER"""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field
from starlette.responses import Response

from ..errors import CogLLMError, UnsupportedOption
from ..limits import MAX_PROMPTS
from ..system.log import logger
from .bodies import RAW_PROMPT, Object, Texts
from .dialect import Dialect, Route
from .openai.bodies import OpenAiBody
from .streaming import Deferred

_INPUTS = {
    "tokens_to_generate": "max_tokens",
    "random_seed": "seed",
    **{name: name for name in ("temperature", "top_k", "top_p", "repetition_penalty")},
}


class RulerBody(OpenAiBody):
    """What RULER's client sends, with the defaults of its own server."""

    unsupported: ClassVar = {**OpenAiBody.unsupported, "min_p": (0,), "logit_bias": ({},)}

    prompts: Annotated[Texts, Field(min_length=1, max_length=MAX_PROMPTS)]
    tokens_to_generate: int = 64
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    random_seed: int = 0
    repetition_penalty: float = 1.2
    stop_words_list: str | Texts = ""
    max_attention_window_size: int | None = None

    def defaults(self) -> Object:
        """These come below the deployment's and the model's."""
        left_out = _INPUTS.keys() - self.model_fields_set
        return {"add_bos": False} | {_INPUTS[name]: getattr(self, name) for name in left_out}

    def requests(self) -> list[Object]:
        names = _INPUTS | {"stop_words_list": "stop_sequences"}
        shared = RAW_PROMPT | {
            names[name]: getattr(self, name) for name in names.keys() & self.model_fields_set
        }
        return [shared | {"prompt": prompt} for prompt in self.prompts]


class Ruler(Dialect):
    def routes(self) -> Sequence[Route]:
        return [("PUT", "/generate", self.ruler)]

    def error_body(self, error: CogLLMError) -> Any:
        logger.warning("PUT /generate failed, and RULER will score this as an answer: %s", error)
        return [str(error)]  # its client breaks on anything but a list

    async def ruler(self, body: RulerBody) -> Response:
        async def make() -> list[str]:
            self._check_window(body.max_attention_window_size)
            requests = body.requests()
            defaults = body.defaults()
            replies = await self.llm.prepare(requests, defaults=defaults, observer=self.metrics)
            return [result.text for result in await replies.results()]

        return Deferred(make, self)

    def _check_window(self, asked: int | None) -> None:
        """A window is fixed at the start. Any that spans the context is the same as none."""
        deployed = str(self.llm.settings.engine_args.get("max_attention_window_size", ""))
        context = self.llm.info.context_length
        window = min(int(deployed), context) if deployed.isdigit() else context
        if asked is not None and min(asked, context) != window:
            raise UnsupportedOption(
                f"max_attention_window_size is {window} in this deployment, and a request cannot "
                "change it. Send that, or leave it out.",
                "max_attention_window_size",
            )
