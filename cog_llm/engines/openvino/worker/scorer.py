"""Log-probabilities of given tokens, with their likeliest alternatives, by plain inference.

The pipeline cannot do this: it has no alternatives, and its `echo` is wrong in a batch and after
a hit in the prefix cache. Memory is bounded by scoring one job at a time, a chunk at each step.
https://github.com/openvinotoolkit/openvino.genai/tree/master/src/cpp/src/sampling
"""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from ....weights.model import OPENVINO_GRAPH
from ...base import Logprob
from .job import Job
from .options import WorkerOptions
from .pipeline import cpu_properties

_CHUNK = 64


class Scorer:
    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        self._compiled: Future[Any] | None = None
        self._job: Job | None = None
        self._state: Any = None
        self._position = 0

    def is_ready(self) -> bool:
        """The model is compiled a second time, on first use and beside the running streams."""
        if self._compiled is None:
            graph = Path(self._options.model, OPENVINO_GRAPH)
            self._compiled = ThreadPoolExecutor(1).submit(
                ov.Core().compile_model, graph, "CPU", cpu_properties(self._options)
            )
        return self._compiled.done()

    def step(self, job: Job) -> bool:
        """Score the job's next chunk, and say whether that was its last."""
        assert self._compiled
        if job is not self._job:
            self._job, self._position = job, 0
            self._state = self._compiled.result().create_infer_request()
        ids, start = job.request.prompt_ids, self._position
        end = self._position = min(start + _CHUNK, len(ids) - 1)
        logits = self._logits(ids[start:end], start)
        # The logits at one position judge the token at the next.
        first = max(len(ids) - job.request.max_tokens, start + 1)
        judged, last = ids[first : end + 1], end == len(ids) - 1
        if judged:
            scores = _scores(logits[first - 1 - start :], judged, job.request.logprobs or 0)
            job.client.send(judged, scores, last=last)
            job.silent = False
        if last:
            self._job = self._state = None
        return last

    def _logits(self, ids: Any, start: int) -> NDArray[np.float32]:
        end = start + len(ids)
        inputs = {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end, dtype=np.int64)[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        taken = {port.any_name for port in self._state.model_inputs}
        self._state.infer({k: v for k, v in inputs.items() if k in taken}, share_outputs=True)
        logits: NDArray[np.float32] = self._state.get_tensor("logits").data[0]
        return logits


def _scores(logits: NDArray[np.float32], ids: Any, count: int) -> list[Logprob]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    scores = []
    for row, token_id in zip(shifted, ids, strict=True):
        best = np.argpartition(row, -count)[-count:].tolist() if count else []
        top = sorted(((other, float(row[other])) for other in best), key=lambda pair: -pair[1])
        scores.append(Logprob(float(row[token_id]), top))
    return scores
