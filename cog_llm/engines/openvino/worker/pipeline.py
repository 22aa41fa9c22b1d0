"""OpenVINO GenAI's continuous-batching pipeline, in our terms."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino as ov
import openvino_genai as genai

from ...base import EngineRequest, Logprob
from .options import WorkerOptions


@dataclass(slots=True)
class StepOutput:
    """What one request has made since it was last read."""

    ids: list[int]
    logprobs: list[Logprob]
    finished: bool
    dropped: bool  # by the pipeline, for want of KV cache


def cpu_properties(options: WorkerOptions) -> dict[str, Any]:
    # By default, OpenVINO computes in 16 bits on processors that can.
    properties: dict[str, Any] = {
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": options.kv_cache_precision,
        # A pinned thread must wait for the serving processes, and engines would share cores.
        "ENABLE_CPU_PINNING": False,
    }
    if options.threads:
        properties["INFERENCE_NUM_THREADS"] = options.threads
    return properties


class GenAiPipeline:
    """A model that takes requests at any time, and moves them all on at each step."""

    def __init__(self, options: WorkerOptions, tokenizer: Any = None) -> None:
        config = genai.SchedulerConfig()
        config.num_kv_blocks = options.kv_blocks
        config.max_num_seqs = options.max_sequences
        config.max_num_batched_tokens = options.step_tokens
        config.dynamic_split_fuse = True
        config.enable_prefix_caching = options.enable_prefix_caching
        self.tokenizer = tokenizer or genai.Tokenizer(options.vocabulary)
        self._speculative_tokens = options.speculative_tokens
        properties = cpu_properties(options)
        if options.prompt_lookup:
            properties["prompt_lookup"] = True
        self._pipeline = genai.ContinuousBatchingPipeline(
            options.model, self.tokenizer, config, "CPU", **properties
        )
        self._request_ids = itertools.count()

    def add(self, request: EngineRequest, ebnf: str = "") -> Any:
        """Start a request, and return the handle through which it is read and cancelled."""
        ids = _tensor(request)
        config = _generation_config(request, ebnf)
        if self._speculative_tokens:
            config.num_assistant_tokens = self._speculative_tokens
            config.max_ngram_size = 3
        return self._pipeline.add_request(next(self._request_ids), ids, config)

    def compile(self, ebnf: str) -> None:
        """Compile a grammar by generating one token, which lets other threads run."""
        request = EngineRequest([0], max_tokens=1, end_ids=[0])
        self._pipeline.generate([_tensor(request)], [_generation_config(request, ebnf)])

    def has_work(self) -> bool:
        return bool(self._pipeline.has_non_finished_requests())

    def step(self) -> None:
        self._pipeline.step()

    @staticmethod
    def read(handle: Any, with_logprobs: bool) -> StepOutput:
        ids: list[int] = []
        logprobs: list[Logprob] = []
        while handle.can_read():
            for piece in handle.read().values():
                ids += piece.generated_ids
                if with_logprobs:
                    logprobs += map(Logprob, piece.generated_log_probs)
        status = handle.get_status()
        ended = status != genai.GenerationStatus.RUNNING
        return StepOutput(ids, logprobs, ended, ended and status != genai.GenerationStatus.FINISHED)


def _tensor(request: EngineRequest) -> Any:
    return ov.Tensor(np.array([request.prompt_ids], np.int64))


def _generation_config(request: EngineRequest, ebnf: str) -> Any:
    sampling = request.sampling
    config = genai.GenerationConfig()
    config.max_new_tokens = request.max_tokens
    if request.end_ids:
        config.eos_token_id = request.end_ids[0]
        config.stop_token_ids = set(request.end_ids)
        config.min_new_tokens = min(request.min_tokens, request.max_tokens)
    else:
        config.ignore_eos = True
    if not sampling.greedy:
        config.do_sample = True
        config.temperature = sampling.temperature
        config.top_p = sampling.top_p
        config.top_k = sampling.top_k
        config.min_p = min(sampling.min_p, 1 - 1e-6)  # it refuses 1
        config.rng_seed = request.short_seed
    config.presence_penalty = sampling.presence_penalty
    config.frequency_penalty = sampling.frequency_penalty
    config.repetition_penalty = sampling.repetition_penalty
    if request.logprobs is not None:
        config.logprobs = 1
    if ebnf:
        structure = genai.StructuredOutputConfig()
        structure.grammar = ebnf
        config.structured_output_config = structure
    return config
