"""How many slots the server gets, and of what length. It takes all their memory at its start."""

_SLOTS = 8  # on a CPU, more are hardly faster
_SHORTEST = 8192
_LEAST = 256
_ORDINARY_BYTES = 4 << 30


def slots_and_context(
    *,
    slots: int | None,
    context: int | None,
    longest: int,
    token_bytes: int,
    weights: int,
    memory: int,
) -> tuple[int, int]:
    """Return the number of slots and their length, keeping whichever of them is given.

    If memory is short, the length is cut before the number is.
    """
    budget = min((memory - weights) // 2, max(_ORDINARY_BYTES, weights))
    tokens = max(budget // max(token_bytes, 1), _LEAST)
    if context is None:
        share = tokens // (slots or _SLOTS)
        if not slots:
            share = max(share, min(_SHORTEST, tokens))
        context = min(longest, max(share, _LEAST))
    return slots or max(min(tokens // context, _SLOTS), 1), context
