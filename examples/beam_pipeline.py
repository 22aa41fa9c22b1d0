"""Answers every line of a text file with a language model, in an Apache Beam pipeline.

    python examples/beam_pipeline.py --input examples/questions.txt --output out/answers

Replies go to OUTPUT-*.jsonl, and rows that the model refuses to OUTPUT.failed-*.jsonl. Other flags
are Beam's. Without a --runner, the pipeline runs on this machine.
"""

import argparse
import codecs
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import apache_beam as beam
import webencodings
from apache_beam.io import fileio
from apache_beam.io.filesystems import FileSystems
from apache_beam.metrics import MetricsFilter
from apache_beam.ml.inference.base import PredictionResult, RunInference
from apache_beam.options.pipeline_options import PipelineOptions

from cog_llm.beam import ChatModelHandler, SplitErrors


def prompts_in(file: fileio.ReadableFile, encoding: str) -> Iterator[str]:
    """Yield the lines that are not blank. Beam's own ReadFromText reads only UTF-8."""
    with file.open() as stream:
        data = b"".join(iter(lambda: stream.read(1 << 20), b""))
    unless_marked = webencodings.Encoding(encoding, codecs.lookup(encoding))
    text, _ = webencodings.decode(data, unless_marked, errors="surrogateescape")
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if re.search(r"[\0\udc80-\udcff]", line):  # bytes that are no text in this encoding
            raise ValueError(
                f"{file.metadata.path}, line {number} is not {encoding}. See --encoding."
            )
        if line.strip("\ufeff \t"):
            yield line.strip("\ufeff \t")


def reply_line(result: PredictionResult) -> str:
    reply = result.inference
    return json.dumps(
        {"prompt": result.example, "output": reply.text, "finish_reason": reply.finish_reason}
    )


def failure_line(result: PredictionResult) -> str:
    return json.dumps({"prompt": result.example, "error": str(result.inference)})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--input", required=True, help="a file or a glob, with one prompt a line")
    parser.add_argument("--encoding", default="utf-8", help="for files without a byte-order mark")
    parser.add_argument("--output", required=True, help="the start of the output files' names")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat_template", help="a Jinja file, on any Beam file system")
    parser.add_argument("--max_tokens", type=int, default=64)
    # Beam's default would download its Prism runner.
    parser.add_argument("--runner", default="FnApiRunner")
    arguments, beam_flags = parser.parse_known_args(argv)
    options = PipelineOptions(beam_flags, runner=arguments.runner)
    FileSystems.set_options(options)
    # Beam matches no local glob that lacks a folder.
    pattern = arguments.input if "://" in arguments.input else str(Path(arguments.input).absolute())
    if not FileSystems.match([pattern], limits=[1])[0].metadata_list:
        parser.error(f"no file matches {arguments.input}")

    handler = ChatModelHandler(arguments.model, arguments.chat_template, return_errors=True)
    sampling = {"max_tokens": arguments.max_tokens, "temperature": 0}
    with handler, beam.Pipeline(options=options) as pipeline:
        replies, failures = (
            pipeline
            | fileio.MatchFiles(pattern)
            | fileio.ReadMatches()
            | beam.FlatMap(prompts_in, arguments.encoding)
            | beam.Reshuffle()  # spreads even one small file over the workers
            | RunInference(handler, inference_args=sampling)
            | SplitErrors()
        )
        for name, rows, line, path in (
            ("replies", replies, reply_line, arguments.output),
            ("failures", failures, failure_line, f"{arguments.output}.failed"),
        ):
            lines = rows | f"Format {name}" >> beam.Map(line)
            lines | f"Write {name}" >> beam.io.WriteToText(path, ".jsonl")

    counters = pipeline.result.metrics().query(MetricsFilter().with_namespace("cog_llm"))
    for counter in counters["counters"]:
        print(f"{counter.key.metric.name}: {counter.result}")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("cog_llm").setLevel(logging.INFO)
    main()
