"""How much of a long prompt one step reads while other streams wait for their next token."""

from collections import deque

from ..capacity import BLOCK_TOKENS

# A step with a piece of a prompt in it may take this many times as long as one without.
_SLOWDOWN = 3.5


class Pacer:
    """Goes by the clock, since the right amount depends on the machine, the model and the load."""

    def __init__(self, most_tokens: int) -> None:
        # Whole blocks, since the pipeline would read a part-filled one again.
        self.tokens = BLOCK_TOKENS
        self._most = most_tokens
        # The least of these counts, since any one step may have been held up.
        self._plain_seconds: deque[float] = deque(maxlen=8)

    def record(self, seconds: float, prompt_tokens: int) -> None:
        """Of a step in which some stream generated."""
        if not prompt_tokens:
            self._plain_seconds.append(seconds)
        elif self._plain_seconds and BLOCK_TOKENS <= prompt_tokens <= self._most:
            # As if the whole step grew with the prompt, which errs on the even side.
            fits = _SLOWDOWN * min(self._plain_seconds) / seconds * prompt_tokens
            self.tokens = max(int(min(fits, self._most)) // BLOCK_TOKENS, 1) * BLOCK_TOKENS
