"""How much of a long prompt one step reads while other streams wait for their next token."""

from ..capacity import BLOCK_TOKENS

# A step with a piece of a prompt in it may take this many times as long as one without.
_SLOWDOWN = 3.0


class Pacer:
    """Goes by the clock, since the right amount depends on the machine, the model and the load."""

    def __init__(self, most_tokens: int) -> None:
        self.tokens = BLOCK_TOKENS
        self._most = most_tokens
        self._plain_seconds = 0.0

    def record(self, seconds: float, prompt_tokens: int) -> None:
        """Of a step in which some stream generated."""
        if not prompt_tokens:
            self._plain_seconds = seconds
        elif prompt_tokens <= self._most and seconds > self._plain_seconds:
            per_token = (seconds - self._plain_seconds) / prompt_tokens
            fits = min((_SLOWDOWN - 1) * self._plain_seconds / per_token, self._most)
            self.tokens = max(int(fits) // BLOCK_TOKENS, 1) * BLOCK_TOKENS
