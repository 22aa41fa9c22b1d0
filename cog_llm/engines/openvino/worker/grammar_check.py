"""Trying each new grammar in a process of its own, before the shared pipeline sees it.

The pipeline builds a grammar inside `step()`, and has no way to check one first. A schema that it
rejects breaks the pipeline for everyone, and one that takes minutes to build stops all streams.
So it is first tried on a toy model with the real vocabulary, where neither matters.
https://github.com/openvinotoolkit/openvino.genai/tree/master/src/cpp/src/sampling
"""

import contextlib
import json
import resource
import signal
import subprocess
import sys
import tempfile
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ....errors import InvalidSchema
from ....request.schemas import Grammar
from ....system.process.child import python_command
from ...base import Request
from .options import WorkerOptions

# All streams pause while the real pipeline builds the same grammar, so this bounds that pause.
MAX_BUILD_SECONDS = 10
_MAX_BUILD_BYTES = 2 << 30
_REMEMBERED = 256
_VERDICT = "verdict: "


class GrammarChecker:
    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        self._pool = ThreadPoolExecutor(1)
        self._problems: OrderedDict[Grammar, Future[str | None]] = OrderedDict()

    def is_usable(self, grammar: Grammar | None) -> bool:
        """True if it is, False while that is being found out. Raises if it is not."""
        if grammar is None:
            return True
        if grammar not in self._problems:
            self._problems[grammar] = self._pool.submit(self._find_problem, grammar)
            if len(self._problems) > _REMEMBERED + self._options.max_sequences:
                self._problems.popitem(last=False)[1].cancel()
        self._problems.move_to_end(grammar)
        if not self._problems[grammar].done():
            return False
        if problem := self._problems[grammar].result():
            raise InvalidSchema(f"The engine cannot enforce this {grammar.kind}: {problem}")
        return True

    def _find_problem(self, grammar: Grammar) -> str | None:
        verdict = ""
        with contextlib.suppress(subprocess.TimeoutExpired):
            trial = subprocess.run(
                python_command(__name__),
                input=json.dumps([asdict(self._options), asdict(grammar)]).encode(),
                capture_output=True,
                timeout=6 * MAX_BUILD_SECONDS,  # in case it hangs before it has set its alarm
                check=False,
            )
            if trial.returncode == 0:
                return None
            verdict = trial.stdout.decode(errors="replace").partition(_VERDICT)[2].strip()
        return verdict or (
            f"its grammar could not be built in {MAX_BUILD_SECONDS} s and "
            f"{_MAX_BUILD_BYTES >> 30} GiB. Use fewer or smaller bounds, patterns and choices."
        )


class _Zeros:
    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        return np.zeros(shape, np.float32)


def _try_grammar(real: WorkerOptions, grammar: Grammar) -> int:
    import psutil

    from ....weights.convert.architecture import Architecture
    from ....weights.convert.graph import write_graph
    from .pipeline import GenAiPipeline

    toy = Architecture(real.vocab_size, 16, 16, 1, 1, 1, 16, 1e-5, np.ones(8, np.float32), 64)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        write_graph(toy, _Zeros(), "f16", Path(folder))
        options = WorkerOptions(folder, real.vocabulary, real.vocab_size, 4, 1, threads=1)
        pipeline = GenAiPipeline(options)
    handle = pipeline.add(Request([0], max_tokens=1, end_ids=[0], grammar=grammar))
    room = psutil.Process().memory_info().data + _MAX_BUILD_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (room, room))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(MAX_BUILD_SECONDS)
    try:
        while not pipeline.read(handle, False).finished:
            pipeline.step()
    except RuntimeError as error:
        reason = " ".join(str(error).split()).rpartition(".cc:")[2].partition(": ")[2]
        print(f"{_VERDICT}{(reason or str(error))[:300]!r}. Change or remove that part.")
        return 1
    return 0


if __name__ == "__main__":
    _options, _grammar = json.load(sys.stdin)
    sys.exit(_try_grammar(WorkerOptions(**_options), Grammar(**_grammar)))
