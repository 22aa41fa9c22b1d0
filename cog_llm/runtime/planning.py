"""From a caller's inputs to the request that an engine gets."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..engines.base import Request
from ..engines.capabilities import Capabilities
from ..errors import InvalidArgument
from ..request.inputs import Inputs
from ..request.patterns import choices_regex, plain_regex
from ..request.results import Prompt
from ..request.schemas import Grammar, check_valid, schema_text
from ..text.reply import Reply, TokenReply
from ..text.tokenizer import Tokenizer
from ..text.tool_calls import CLOSE, OPEN
from .prompts import PromptBuilder

_MAX_TOP_K = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Plan:
    """All that the replies to one prompt share."""

    inputs: Inputs
    prompt: Prompt
    request: Request  # less its seed
    reply: Reply  # before its first token
    scores_afterwards: bool  # the log-probs asked for need a second pass

    def seed(self, sample: int) -> int:
        """As the caller gave it, or would have to in order to get this sample again."""
        if (seed := self.inputs.seed) is None:
            return secrets.randbits(32)
        return (seed + sample) % 2**64 if sample else seed

    def scoring_request(self, reply_ids: Sequence[int]) -> Request:
        ids = [*self.prompt.ids, *reply_ids]
        count = len(ids) - 1 if self.inputs.prompt_logprobs else len(reply_ids)
        return Request(ids, count, logprobs=self.inputs.logprobs or 0, scores=True)


@dataclass(frozen=True, slots=True)
class Planner:
    engine: Capabilities
    prompts: PromptBuilder
    end_ids: Sequence[int]

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None for a hosted API, which takes text and gives text."""
        return self.prompts.chat.tokenizer if self.prompts.chat else None

    def plan(self, inputs: Inputs) -> Plan:
        self.engine.check(inputs)
        grammar, prompt = self._grammar(inputs), self.prompts.build(inputs)
        self._check_ids("prompt", prompt.ids)
        self._check_ids("logit_bias", inputs.logit_bias or ())
        limits, sampling = self.engine.limits, inputs.sampling
        if sampling.top_k >= (limits.vocab_size or _MAX_TOP_K):
            sampling = replace(sampling, top_k=0)
        scores = inputs.prompt_logprobs
        scores |= bool(inputs.logprobs) and not self.engine.streams_alternatives
        max_tokens = min(inputs.max_tokens, limits.context_length - len(prompt.ids))
        request = Request(
            prompt.ids,
            max_tokens,
            min_tokens=min(inputs.min_tokens, max_tokens),
            end_ids=() if inputs.ignore_eos else self.end_ids,
            sampling=sampling,
            seed_is_callers=inputs.seed is not None,
            grammar=grammar,
            logprobs=None if scores else inputs.logprobs,
            messages=prompt.messages,
            template_variables=inputs.template_variables if prompt.messages else {},
            tools=None if self.tokenizer else inputs.tools,
            prompt_text=prompt.text,
        )
        return Plan(inputs, prompt, request, self._reply(inputs, request), scores)

    def _reply(self, inputs: Inputs, request: Request) -> Reply:
        if self.tokenizer is None:
            return Reply(inputs.stop, keep_stop=inputs.include_stop_str_in_output)
        return TokenReply(
            self.tokenizer,
            request.prompt_ids,
            max_tokens=request.max_tokens,
            min_tokens=request.min_tokens,
            end_ids=request.end_ids,
            stops=inputs.stop,
            stop_ids=inputs.stop_token_ids,
            keep_stop=inputs.include_stop_str_in_output,
            shown=(OPEN, CLOSE) if inputs.tools else (),
            # A pattern asks for its first space, even where decoding would drop it.
            keep_space=bool(inputs.regex or inputs.choices),
        )

    def _grammar(self, inputs: Inputs) -> Grammar | None:
        if inputs.regex or inputs.choices:
            pattern = plain_regex(inputs.regex) if inputs.regex else choices_regex(inputs.choices)
            return Grammar("regex", pattern)
        schema = inputs.json_schema
        if self.tokenizer is None:  # the API forces calls itself, and judges what it can enforce
            return None if schema is None else Grammar("json_schema", check_valid(schema))
        schema = inputs.tools.constrain(schema) if inputs.tools else schema
        return None if schema is None else Grammar("json_schema", schema_text(schema))

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        size = self.engine.limits.vocab_size
        if size and (largest := max(ids, default=0)) >= size:
            raise InvalidArgument(
                f"{name} has the token id {largest}, and this model's ids end at {size - 1}. Use "
                "its own tokenizer.",
                name,
            )
