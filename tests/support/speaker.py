"""A model for chats, which says what it is told to, over a scripted Triton."""

from .scripted_triton import tokens
from .tiny_tokenizer import EOS, SPECIALS


def _is_chat(body):
    """Say whether a request is a chat, and not the health check that follows a failure."""
    return SPECIALS.index("<|assistant|>") in body["input_ids"]


class Speaker:
    def __init__(self, triton, tokenizer):
        self._triton = triton
        self._tokenizer = tokenizer

    def says(self, *parts):
        """Reply to the next chats with these texts, and the script's own steps between them."""
        script = []
        for part in parts:
            is_text = isinstance(part, str)
            script += tokens(*self._tokenizer.encode_further(part)) if is_text else [part]
        self._triton.script = lambda body: (
            [*script, *tokens(EOS)] if _is_chat(body) else tokens(300)
        )

    @property
    def request(self):
        return [*filter(_is_chat, self._triton.requests)][-1]

    @property
    def heard(self):
        """The last prompt, as in `user:Hi|assistant:`."""
        text = self._tokenizer.backend.decode(self.request["input_ids"], skip_special_tokens=False)
        text = text.removeprefix("<s>").replace("<|eot|>", "|")
        return text.replace("<|", "").replace("|> ", ":").replace("|>", ":")
