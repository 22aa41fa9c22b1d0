"""How much of a long prompt one step reads while other streams wait for their next token."""

from collections import deque

from ..capacity import BLOCK_TOKENS

# A step with a piece of a prompt in it may take this many times as long as one without.
_SLOWDOWN = 3.5
_LEAST = BLOCK_TOKENS // 2


class Pacer:
    """Goes by the clock, since the right amount depends on the machine, the model and the load."""

    def __init__(self, most_tokens: int) -> None:
        self.tokens = _LEAST
        self._most = most_tokens
        # The least of these counts, since any one step may have been held up.
        self._plain_seconds: deque[float] = deque(maxlen=8)

    def record(self, seconds: float, prompt_tokens: int) -> None:
        """Of a step in which some stream generated."""
        plain = min(self._plain_seconds, default=seconds)
        if not prompt_tokens:
            self._plain_seconds.append(seconds)
        elif prompt_tokens <= self._most and seconds > plain:
            fits = min((_SLOWDOWN - 1) * plain / (seconds - plain) * prompt_tokens, self._most)
            self.tokens = max(int(fits) // _LEAST, 1) * _LEAST
