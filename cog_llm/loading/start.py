"""From settings to a running pipeline, and swapping the weights under one."""

import asyncio
import contextlib
from contextlib import AbstractAsyncContextManager

from ..config import Settings
from ..config.files import read_text
from ..config.packed import with_packed
from ..engines.capabilities import Capabilities
from ..errors import (
    CogLLMError,
    InvalidConfig,
    InvalidPredictorConfig,
    PromptTooLong,
    TokenizerNotFound,
)
from ..generation.limiter import ConcurrencyLimiter
from ..generation.pipeline import Pipeline, Submission
from ..generation.planning import Planner
from ..generation.prompts import UNKNOWN_CALLS, PromptBuilder
from ..generation.streams import Replies
from ..request.inputs import Inputs
from ..request.results import ModelInfo
from ..supervisor.supervisor import Supervisor
from ..system.log import logger, phase
from ..system.resource_errors import naming_shortages
from ..system.tasks import task_group
from ..text.chat_template.capabilities import TemplateCapabilities, probe
from ..text.chat_template.encoder import ChatEncoder
from ..text.chat_template.fitter import Fitter
from ..text.chat_template.turns import plain_turn_markers, turn_end
from ..text.formats.recognition import recognise
from ..text.formats.reply_format import ReplyFormat
from ..text.tokenizer import Tokenizer
from ..weights import cog_vllm
from ..weights.model import Kind, Model
from .defaults import COG_TRITON_DEFAULTS, model_defaults
from .engine_choice import check_machine, create_engine
from .prepare import cached_model, fetch_model, is_outdated, prepare_model

# The engine's first prompt of several tokens is slow, so no caller should be the one to send it.
_WARM_UP = {
    "prompt_template": "Hello, how are you?",
    "system_prompt": "",
    "max_tokens": 2,
    "temperature": 0,
}
# This proves the key and the model's name. Many APIs have only chats, and refuse some options.
_HOSTED_WARM_UP = {"messages": [{"role": "user", "content": "Hi"}]}
_ITS_OWN_END = (-1,)  # stands for end tokens that only the API knows


async def get_weights(settings: Settings) -> Model:
    await asyncio.to_thread(check_machine, settings)
    with phase("Weights ready"):
        return await prepare_model(settings)


class _Outdated(Exception):
    """The source has other weights than the cached copy that is being loaded."""


async def start(settings: Settings) -> Pipeline:
    """Start on the cached weights while their sources are checked, and again if they differ."""
    await asyncio.to_thread(check_machine, settings)
    with phase("Weights ready"):
        model = await cached_model(settings) or await fetch_model(settings)
    check = asyncio.create_task(is_outdated(model))
    try:
        return await load(model, settings, None, check)
    except (_Outdated, CogLLMError):
        if not await check:  # new weights may mend what the old ones failed on
            raise
    finally:
        check.cancel()
    logger.info("The cached weights may be outdated, so the engine waits for the current ones.")
    with phase("Weights ready"):
        model = await fetch_model(settings)
    return await load(model, settings)


async def _confirm(model: Model, check: asyncio.Task[bool] | None) -> None:
    if check:
        await asyncio.wait([check])  # which a failed load must not cancel
        if check.result():
            raise _Outdated
    logger.info("Weights: %s", model.identity)
    for name, adapter in model.adapters.items():
        logger.info("Adapter %s: %s", name, adapter.identity)


async def load(
    model: Model,
    settings: Settings,
    count: int | None = None,
    check: asyncio.Task[bool] | None = None,
) -> Pipeline:
    """Start the engine on a model, unless `check` finds the model outdated.

    With a `count`, only that many of the replicas are started.
    """
    supervisor = None
    settings = _with_packed(settings, model)
    try:
        with naming_shortages(model.folder):
            engine = await asyncio.to_thread(create_engine, settings, model)
        supervisor = Supervisor(engine, settings)
        async with task_group() as group:  # each takes seconds, the engine in another process
            group.create_task(_confirm(model, check))
            group.create_task(supervisor.start(count))
            chat = group.create_task(asyncio.to_thread(_load_chat, model, settings))
        found = [replica.process.connection.capabilities for replica in supervisor.replicas[:count]]
        capabilities = Capabilities.common_to(found)
        planner = _make_planner(capabilities, chat.result(), model, settings)
        limiter = ConcurrencyLimiter(settings.max_concurrency, settings.max_queue)
        pipeline = Pipeline(settings, model, _info(planner, model), planner, supervisor, limiter)
        with phase("Warmed up"), contextlib.suppress(PromptTooLong):
            await _warm_up(pipeline, len(found))
    except BaseException:
        try:
            if supervisor:
                await _stop(supervisor)
        finally:
            model.release()
        raise
    return pipeline


def _with_packed(settings: Settings, model: Model) -> Settings:
    merged = with_packed(settings, model.settings)
    used = [n for n in model.settings if getattr(merged, n) != getattr(settings, n)]
    if used:
        logger.info("The weights bring these settings: %s.", ", ".join(used))
    return merged


async def _warm_up(pipeline: Pipeline, count: int) -> None:
    is_hosted = pipeline.supervisor.engine.is_hosted
    limit = {"max_tokens": pipeline.settings.defaults.get("max_tokens")}  # some APIs need one
    first = Inputs.parse(_HOSTED_WARM_UP | limit if is_hosted else _WARM_UP)
    replies = Replies([Submission(pipeline, first)], count, wait=True)
    async with contextlib.aclosing(replies.batches()) as batches:
        async for _ in batches:
            if is_hosted:  # one token is proof enough, and the rest would be paid for
                break


async def _stop(supervisor: Supervisor) -> None:
    """A close may come while a failed load is stopping its engine, which nobody else knows of."""
    stopping = asyncio.create_task(supervisor.stop())
    try:
        await asyncio.shield(stopping)
    finally:
        await stopping


def drained(pipeline: Pipeline) -> AbstractAsyncContextManager[None]:
    """Lets the requests on a lone engine finish, and holds back new ones, for a `swap`."""
    return pipeline.limiter.shut() if len(pipeline.replicas) == 1 else contextlib.nullcontext()


async def swap(pipeline: Pipeline, model: Model, settings: Settings) -> None:
    """The old weights stop first, since two would not fit on a GPU."""
    old_model = pipeline.model
    old = pipeline.supervisor
    try:
        if len(old.replicas) > 1:
            await _swap_in_turn(pipeline, model, settings)
        else:
            await old.stop()
            pipeline.take_over(await _load_first(model, settings, old))
    finally:
        if pipeline.model is not old_model:
            old_model.release()


async def _swap_in_turn(pipeline: Pipeline, model: Model, settings: Settings) -> None:
    """New requests go to the new weights as soon as one replica has them."""
    old = pipeline.supervisor
    await old.retire(0)
    pipeline.take_over(await _load_first(model, settings, old))
    pipeline.outgoing = old
    try:
        for index, replica in enumerate(pipeline.supervisor.replicas[1:], 1):
            await old.retire(index)
            try:
                await replica.start()
            except CogLLMError as error:
                logger.error("Replica %d did not start on the new weights. %s", index, error)
    finally:
        pipeline.outgoing = None
        await _stop(old)


async def _load_first(model: Model, settings: Settings, old: Supervisor) -> Pipeline:
    try:
        return await load(model, settings, count=1)
    except Exception as error:
        logger.error("The new weights failed, so the old ones come back. %s", error)
        await old.revive(0)
        raise


def inspect(model: Model, settings: Settings) -> ModelInfo:
    """Make every check of a start that needs no running engine. This blocks."""
    settings = _with_packed(settings, model)
    capabilities = create_engine(settings, model).capabilities
    return _info(_make_planner(capabilities, _load_chat(model, settings), model, settings), model)


def _load_chat(model: Model, settings: Settings) -> Fitter | None:
    if model.kind is Kind.HOSTED:
        return None
    with phase("Tokenizer ready"), naming_shortages(model.tokenizer_folder):
        packed = model.predictor_config()
        template = packed.chat_template if packed else None
        if settings.chat_template:
            template = read_text(settings.chat_template)
        # llama-server gives a chat the BOS, so exporters take it out of a GGUF file's template.
        adds_bos = model.kind is Kind.GGUF and settings.add_bos is not False
        chat = ChatEncoder(Tokenizer.load(model.tokenizer_folder), template, adds_bos=adds_bos)
        problem = chat.syntax_error()
        if problem and template:
            kind = InvalidConfig if settings.chat_template else InvalidPredictorConfig
            raise kind(f"{settings.chat_template or cog_vllm.NAME}, {problem}. Fix the template.")
        fitter = _fitter(chat, settings)
        markers = plain_turn_markers(fitter)
        if markers:
            tokenizer = chat.tokenizer.with_special(markers)
            fitter = _fitter(ChatEncoder(tokenizer, template, adds_bos=adds_bos), settings)
        if not fitter.format.reads_calls:
            logger.warning(UNKNOWN_CALLS)
        return fitter


def _fitter(chat: ChatEncoder, settings: Settings) -> Fitter:
    traits = probe(chat)
    return Fitter(chat, traits, _reply_format(chat, traits, settings))


def _reply_format(
    chat: ChatEncoder, traits: TemplateCapabilities, settings: Settings
) -> ReplyFormat:
    form = None
    declared = settings.response_template
    if declared is not None:
        try:
            form = recognise(chat, traits, declared, "response_template")
        except ValueError as error:
            raise InvalidConfig(f"response_template is invalid: {error}. Fix it.") from None
    elif (declared := getattr(chat.tokenizer.pretrained, "response_template", None)) is not None:
        try:
            form = recognise(chat, traits, declared, "the tokenizer's response_template")
        except ValueError as error:
            logger.warning("The tokenizer's response_template is not used: %s.", error)
    return form or recognise(chat, traits)


def _make_planner(
    engine: Capabilities, fitter: Fitter | None, model: Model, settings: Settings
) -> Planner:
    old_style = settings.cog_triton_style or (model.kind is Kind.TENSORRT and not model.packed)
    old_style = old_style and fitter is not None
    if old_style:
        logger.info("Prompting as cog-triton did: no chat template for `prompt`, and no BOS.")
    prompts = PromptBuilder(
        fitter,
        engine.limits.max_prompt,
        template=settings.prompt_template or ("{prompt}" if old_style else None),
        system_prompt=settings.system_prompt,
        add_bos=not old_style if settings.add_bos is None else settings.add_bos,
        parses_raw=settings.response_template is not None,
    )
    if fitter is None:
        return Planner(engine, prompts, _ITS_OWN_END)
    chat = fitter.chat
    vocab_size = engine.limits.vocab_size or 2**31
    if any(token_id >= vocab_size for token_id in settings.end_ids):
        raise InvalidConfig(f"end_ids (or END_ID) must be below {vocab_size}, the model's size.")
    size = chat.tokenizer.pretrained.vocab_size
    if size > vocab_size:
        raise TokenizerNotFound(
            f"The tokenizer has {size} tokens and the model only {vocab_size}, so it is not this "
            "model's. Correct `tokenizer`."
        )
    found = (*settings.end_ids, chat.tokenizer.eos_id, *model.end_ids())
    end_ids = [i for i in dict.fromkeys(found) if i is not None and i < vocab_size]
    defaults = COG_TRITON_DEFAULTS if old_style else model_defaults(model, engine, settings)
    return Planner(engine, prompts, end_ids, turn_end(fitter, end_ids), defaults)


def _info(planner: Planner, model: Model) -> ModelInfo:
    engine = planner.engine
    prompts = planner.prompts
    return ModelInfo(
        name=model.name,
        weights=model.kind.value,
        engine=engine.name,
        context_length=engine.limits.context_length,
        max_prompt=engine.limits.max_prompt,
        has_chat_template=prompts.has_chat,
        prompt_template=prompts.template,
        end_ids=tuple(planner.chat_end_ids) if planner.tokenizer else (),
        tokenizer=planner.tokenizer,
        generation_config=model.generation_config(),
        sampling_defaults=planner.defaults,
        reply_format=str(planner.format) if planner.tokenizer else "the API's own",
        thinks=planner.format.thinks,
        reads_calls=planner.format.reads_calls,
        merged=tuple(model.merged),
        loras=engine.adapters,
        identity=model.identity,
        lora_identities={name: adapter.identity for name, adapter in model.adapters.items()},
    )
