"""From a caller's inputs to the request that an engine gets."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..config import Settings
from ..config.files import read_text
from ..engines.base import Engine, Limits, Request, Sampling
from ..errors import (
    InvalidArgument,
    InvalidConfig,
    InvalidPredictorConfig,
    TokenizerNotFound,
    UnsupportedOption,
)
from ..request.inputs import Inputs
from ..request.schemas import check_valid, schema_text
from ..system.log import logger, phase
from ..text.chat import ChatEncoder
from ..text.reply import Reply, TokenReply
from ..text.tokenizer import Tokenizer
from ..text.tool_calls import CLOSE, OPEN
from ..weights import cog_vllm
from ..weights.model import Kind, Model
from .prompts import Prompt, PromptBuilder, choose_form

# Below these, 32-bit arithmetic breaks down, and the result is the likeliest token anyway.
_MIN_TEMPERATURE, _MIN_TOP_P = 1e-5, 1e-9
_MAX_TOP_K = 2**31 - 1
_NO_INPUTS = Inputs()
_ITS_OWN_END = (-1,)  # stands for end tokens that only the engine knows


@dataclass(frozen=True, slots=True)
class Plan:
    prompt: Prompt
    request: Request
    reply: Reply
    seed: int  # as the caller gave it, or would have to
    scores_afterwards: bool  # the log-probs asked for are more than generating gives

    def scoring_request(self, reply_ids: Sequence[int], inputs: Inputs) -> Request:
        ids = [*self.prompt.ids, *reply_ids]
        count = len(ids) - 1 if inputs.prompt_logprobs else len(reply_ids)
        return Request(ids, count, logprobs=inputs.logprobs or 0, scores=True)


@dataclass(frozen=True, slots=True)
class Planner:
    engine: Engine
    prompts: PromptBuilder
    end_ids: Sequence[int]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prompts.chat.tokenizer

    def plan(self, inputs: Inputs) -> Plan:
        wanted = inputs.tools.constrain(inputs.json_schema) if inputs.tools else inputs.json_schema
        schema = None if wanted is None else schema_text(wanted)
        prompt = self._with_images(inputs) if inputs.has_images else self.prompts.build(inputs)
        limits = self.engine.limits
        if limits.vocab_size and max(prompt.ids, default=0) >= limits.vocab_size:
            raise InvalidArgument(
                f"The prompt has the token id {max(prompt.ids)}, and this model's ids end at "
                f"{limits.vocab_size - 1}. Use its own tokenizer.",
                "prompt",
            )
        scores = inputs.prompt_logprobs
        scores |= bool(inputs.logprobs) and not self.engine.streams_alternatives
        seed, request = _request(inputs, prompt, limits, self.end_ids)
        request = replace(request, json_schema=schema, logprobs=None if scores else inputs.logprobs)
        reply = TokenReply(
            self.tokenizer,
            prompt.ids,
            max_tokens=request.max_tokens,
            min_tokens=request.min_tokens,
            end_ids=request.end_ids,
            stops=inputs.stop,
            stop_ids=inputs.stop_token_ids,
            keep_stop=inputs.include_stop_str_in_output,
            shown=(OPEN, CLOSE) if inputs.tools else (),
        )
        plan = Plan(prompt, request, reply, seed, scores)
        self.engine.check(request)
        if scores:
            self.engine.check(plan.scoring_request([0], inputs))
        return plan

    def _with_images(self, inputs: Inputs) -> Prompt:
        if not self.engine.takes_images:
            raise UnsupportedOption(
                f"This model on the {self.engine.name} engine takes only text. An image needs a "
                "vision model, on the vllm, lmdeploy or remote engine.",
                "image",
            )
        for name in ("tools", "prompt_logprobs"):
            if getattr(inputs, name):
                raise UnsupportedOption(f"A prompt with images cannot have {name}.", name)
        if self.prompts.chat.is_replaced:
            raise UnsupportedOption(
                "The engine renders a prompt with images, and would not use this deployment's "
                "chat template. Put that template among the model's files instead.",
                "image",
            )
        return self.prompts.for_images(inputs)


@dataclass(frozen=True, slots=True)
class RemotePlanner:
    """For an engine that takes text and gives text, with no tokenizer here."""

    engine: Engine
    template: str | None
    system_prompt: str | None
    tokenizer = None

    def plan(self, inputs: Inputs) -> Plan:
        for name in ("prompt_ids", "stop_token_ids", "logprobs", "prompt_logprobs", "add_bos"):
            if getattr(inputs, name) != getattr(_NO_INPUTS, name):
                raise UnsupportedOption(
                    f"The {self.engine.name} engine has no tokenizer, so it cannot honour {name}. "
                    "Leave it out.",
                    name,
                )
        form = choose_form(inputs, self.template, self.system_prompt, has_chat=True)
        prompt = Prompt(form, []) if isinstance(form, str) else Prompt("", [], form)
        seed, request = _request(inputs, prompt, self.engine.limits, _ITS_OWN_END)
        schema = None if inputs.json_schema is None else check_valid(inputs.json_schema)
        request = replace(request, json_schema=schema, tools=inputs.tools, prompt_text=prompt.text)
        self.engine.check(request)
        reply = Reply(inputs.stop, keep_stop=inputs.include_stop_str_in_output)
        return Plan(prompt, request, reply, seed, scores_afterwards=False)


def _request(
    inputs: Inputs, prompt: Prompt, limits: Limits, end_ids: Sequence[int]
) -> tuple[int, Request]:
    max_tokens = min(inputs.max_tokens, limits.context_length - len(prompt.ids))
    seed = secrets.randbits(32) if inputs.seed is None else inputs.seed
    return seed, Request(
        prompt.ids,
        max_tokens,
        min_tokens=min(max(inputs.min_tokens, 0), max_tokens),
        end_ids=() if inputs.ignore_eos else end_ids,
        sampling=_sampling(inputs, seed, limits.vocab_size or _MAX_TOP_K),
        messages=prompt.messages,
        template_variables=(prompt.messages and inputs.chat_template_kwargs) or {},
    )


def load_tokenizer(model: Model, settings: Settings) -> ChatEncoder | None:
    if model.kind is Kind.HOSTED:
        return None
    with phase("Tokenizer ready"):
        packed = model.predictor_config()
        template = packed.chat_template if packed else None
        if settings.chat_template:
            template = read_text(settings.chat_template)
        chat = ChatEncoder(Tokenizer.load(model.tokenizer_folder), template)
        if (problem := chat.syntax_error()) and template:
            kind = InvalidConfig if settings.chat_template else InvalidPredictorConfig
            raise kind(f"{settings.chat_template or cog_vllm.NAME}, {problem}. Mend the template.")
        return chat


def make_planner(
    engine: Engine, chat: ChatEncoder | None, model: Model, settings: Settings
) -> Planner | RemotePlanner:
    if chat is None:
        return RemotePlanner(engine, settings.prompt_template, settings.system_prompt)
    old_style = settings.cog_triton_style or (model.kind is Kind.TENSORRT and not model.packed)
    if old_style:
        logger.info("Prompting as cog-triton did: no chat template for `prompt`, and no BOS.")
    prompts = PromptBuilder(
        chat,
        engine.limits.max_prompt,
        template=settings.prompt_template or ("{prompt}" if old_style else None),
        system_prompt=settings.system_prompt,
        add_bos=not old_style if settings.add_bos is None else settings.add_bos,
    )
    vocab_size = engine.limits.vocab_size or 2**31
    if any(token_id >= vocab_size for token_id in settings.end_ids):
        raise InvalidConfig(f"end_ids (or END_ID) must be below {vocab_size}, the model's size.")
    if (size := chat.tokenizer.pretrained.vocab_size) > vocab_size:
        raise TokenizerNotFound(
            f"The tokenizer has {size} tokens and the model only {vocab_size}, so it is not this "
            "model's. Correct `tokenizer`."
        )
    found = (*settings.end_ids, chat.tokenizer.eos_id, *model.end_ids())
    end_ids = [i for i in dict.fromkeys(found) if i is not None and i < vocab_size]
    return Planner(engine, prompts, end_ids)


def _sampling(inputs: Inputs, seed: int, vocab_size: int) -> Sampling:
    return Sampling(
        temperature=inputs.temperature if inputs.temperature >= _MIN_TEMPERATURE else 0.0,
        top_p=max(inputs.top_p, _MIN_TOP_P) if inputs.top_p else 1.0,
        top_k=inputs.top_k if 0 < inputs.top_k < vocab_size else 0,
        presence_penalty=inputs.presence_penalty,
        frequency_penalty=inputs.frequency_penalty,
        repetition_penalty=inputs.repetition_penalty,
        length_penalty=inputs.length_penalty,
        seed=seed % 2**64,
        seed_is_callers=inputs.seed is not None,
    )
