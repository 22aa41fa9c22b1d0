"""Continuing a reply that a crash cut short, where that breaks no promise."""

from collections.abc import Sequence
from dataclasses import replace

from ..limits import Limits
from .base import EngineRequest


def lost_state(request: EngineRequest) -> str | None:
    """Say what an engine would forget about a reply whose start comes back to it as prompt."""
    if request.sampling.presence_penalty or request.sampling.frequency_penalty:
        return "its presence and frequency penalties would forget the text so far"
    if request.grammar:
        return "its schema, regex or choices would start over"
    return None


def obstacle(request: EngineRequest, ids: Sequence[int], limits: Limits) -> str | None:
    """Say why the reply cannot go on after `ids`, if there is a reason."""
    if not ids or request.scores:
        return None
    if request.messages:
        return "its prompt has images, and only the engine has its tokens"
    if request.seed_is_callers and not request.sampling.greedy:
        return "the rest would not be the text that its seed gives"
    if len(request.prompt_ids) + len(ids) > limits.max_prompt:
        return f"with the text so far it exceeds the engine's {limits.max_prompt}-token input limit"
    return lost_state(request)


def remainder(request: EngineRequest, ids: Sequence[int]) -> EngineRequest:
    """Return the request for what comes after `ids`."""
    if not ids:
        return request
    if request.scores:
        return replace(request, max_tokens=request.max_tokens - len(ids))
    return replace(
        request,
        prompt_ids=[*request.prompt_ids, *ids],
        max_tokens=request.max_tokens - len(ids),
        min_tokens=max(request.min_tokens - len(ids), 0),
        # The same seed would replay the draws already used.
        seed=(request.seed + len(ids)) % 2**64,
    )
