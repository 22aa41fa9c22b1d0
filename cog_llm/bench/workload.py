"""Prompts that no cache has seen, unless a shared prefix is asked for."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..errors import InvalidArgument

# After a space, each is one token in the common vocabularies.
_WORDS = """
    air back bed bird blue boat book box car cat child city cold day dog door dream earth end eye
    face farm field fire fish food foot game glass gold green hair hand head heart hill home horse
    house ice king lake land light line long man map mind money moon music name night oil old page
    paper park part plant rain red river road rock room salt school sea ship sky snow song sound
    star stone story street sun table time town tree voice wall war water way white wind wood word
""".split()  # noqa: SIM905
# Triton takes ids, and every vocabulary has these.
_FIRST_ID = 100


@dataclass(frozen=True, slots=True)
class RandomPrompt:
    """A prompt of one-token words, as text or as ids."""

    words: Sequence[int]

    @property
    def text(self) -> str:
        return "".join(f" {_WORDS[word]}" for word in self.words)

    @property
    def ids(self) -> list[int]:
        return [_FIRST_ID + word for word in self.words]


@dataclass(frozen=True, slots=True)
class Workload:
    """The sizes of every request, and the source of their prompts."""

    input_tokens: int = 64
    output_tokens: int = 128
    shared_prefix: int = 0  # of the input tokens
    seed: int | None = None  # by default, a second run meets no prompt of the first

    def __post_init__(self) -> None:
        if self.shared_prefix > self.input_tokens:
            raise InvalidArgument("--shared-prefix is part of --input-tokens, so cannot exceed it.")

    def prompts(self) -> Iterator[RandomPrompt]:
        rng = random.Random(self.seed)
        words = range(len(_WORDS))
        prefix = rng.choices(words, k=self.shared_prefix)
        while True:
            yield RandomPrompt(prefix + rng.choices(words, k=self.input_tokens - len(prefix)))
