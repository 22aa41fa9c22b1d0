"""How much of a long prompt one step prefills while other streams wait for their next token."""

from collections import deque

from ..capacity import BLOCK_TOKENS

# A step with a piece of a prompt in it may take this many times as long as one without.
_SLOWDOWN = 3.5


class Pacer:
    """Times the steps, since the right amount depends on the machine, the model and the load."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._affordable = 0.0
        # The least of these counts, since any one step may have been held up.
        self._plain_seconds: deque[float] = deque(maxlen=8)

    def tokens(self, streams: int) -> int:
        """Return the next stage's size, in whole blocks: a part-filled one is prefilled again."""
        most = min(int(self._affordable), self._step_tokens - streams)
        return max(most // BLOCK_TOKENS, 1) * BLOCK_TOKENS

    def record(self, seconds: float, streams: int, prompt_tokens: int) -> None:
        """Note a step's time, unless its prompts took more than that one step."""
        if not prompt_tokens:
            self._plain_seconds.append(seconds)
        elif self._plain_seconds and BLOCK_TOKENS <= prompt_tokens <= self._step_tokens - streams:
            # As if the whole step grew with the prompt, which errs on the even side.
            self._affordable = _SLOWDOWN * min(self._plain_seconds) / seconds * prompt_tokens
