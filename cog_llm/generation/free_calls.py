"""Lets a model call tools in its own format, before a grammar is forced on it.

Nothing of this attempt reaches the reader unless it makes acceptable calls.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from ..engines.base import Chunk, EngineRequest
from ..engines.resume import remainder
from ..structured_output.constraint import Constraint
from ..supervisor.supervisor import Supervisor
from ..text.answer import Part
from ..text.output_processor import OutputProcessor
from ..text.tool_calls import ToolCall, ToolCallDelta
from .planning import Plan
from .reply import Reply

# Many models announce a call in a sentence. Past this many characters, it is an answer.
MAX_PREAMBLE = 200


async def try_free_calls(
    plan: Plan, request: EngineRequest, so_far: Reply, supervisor: Supervisor
) -> Reply | None:
    """Continue a copy of the reply without a grammar. Returns it if it ends in acceptable calls."""
    if plan.new_free_reply is None:
        return None
    attempt = Reply(plan.new_free_reply(), with_logprobs=so_far.with_logprobs)
    attempt.ids += so_far.ids
    attempt.logprobs += so_far.logprobs
    for token_id in so_far.ids:
        attempt.token_output.feed(token_id)
    attempt.output.parts.clear()  # the reader gets the reasoning from the original
    if plan.reasoning_budget and so_far.output.is_thinking:
        budget = replace(plan.reasoning_budget, holds_grammar=False)
        attempt.insert(budget.insertion(so_far.token_output, is_first=True))
    if not attempt.output.finish_reason:
        rest = remainder(replace(request, grammar=None), attempt.ids)
        await _read(attempt, supervisor.generate(rest))

    forced = plan.constraint if plan.inputs.tools and plan.inputs.tools.forced else None
    if not await asyncio.to_thread(_is_acceptable, attempt.output, forced):
        return None
    parts = attempt.output.parts
    first = _first_call(parts)
    parts[:first] = [part for part in parts[:first] if not isinstance(part, str)]  # the preamble
    return attempt


async def _read(attempt: Reply, chunks: AsyncGenerator[Chunk, None]) -> None:
    """Read to the reply's end, or until it has begun an answer instead of a call."""
    output = attempt.output
    has_call = False
    chunk = Chunk()
    async with aclosing(chunks):
        async for chunk in chunks:
            attempt.add(chunk)
            has_call = has_call or _first_call(output.parts) is not None
            if output.finish_reason or (not has_call and _is_answer(output.parts)):
                return
    attempt.end(chunk)


def _is_acceptable(output: OutputProcessor, forced: Constraint | None) -> bool:
    """Whether the reply has ended with calls, and only such as `forced` allows."""
    first = _first_call(output.parts)
    if first is None or not output.finish_reason:
        return False
    calls = [part for part in output.parts if isinstance(part, ToolCall)]
    has_more = any(isinstance(part, str) and part.strip() for part in output.parts[first:])
    if output.finish_reason != "length" and (not calls or (forced and has_more)):
        return False
    return not (forced and any(forced.problem(_as_json(call)) for call in calls))


def _first_call(parts: Sequence[Part]) -> int | None:
    for place, part in enumerate(parts):
        if isinstance(part, ToolCallDelta | ToolCall):
            return place
    return None


def _is_answer(parts: Sequence[Part]) -> bool:
    text = "".join(part for part in parts if isinstance(part, str)).lstrip()
    return len(text) > MAX_PREAMBLE or text.startswith(("{", "[", "`"))


def _as_json(call: ToolCall) -> str:
    return f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}'
