"""Answers every line of a text file with a language model, in an Apache Beam pipeline.

    python examples/beam_pipeline.py --input examples/questions.txt --output out/answers

Replies go to OUTPUT-*.jsonl, and rows that the model refuses to OUTPUT.failed-*.jsonl. Other flags
are Beam's. Without a --runner, the pipeline runs on this machine.
"""

import argparse
import json
import logging
from collections.abc import Sequence

import apache_beam as beam
from apache_beam.metrics import MetricsFilter
from apache_beam.ml.inference.base import PredictionResult, RunInference
from apache_beam.options.pipeline_options import PipelineOptions

from cog_llm.beam import ChatModelHandler, SplitErrors


def reply_line(result: PredictionResult) -> str:
    reply = result.inference
    return json.dumps(
        {"prompt": result.example, "output": reply.text, "finish_reason": reply.finish_reason}
    )


def failure_line(result: PredictionResult) -> str:
    return json.dumps({"prompt": result.example, "error": str(result.inference)})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--input", required=True, help="UTF-8 text, with one prompt a line")
    parser.add_argument("--output", required=True, help="the start of the output files' names")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat_template", help="a Jinja file, on any Beam file system")
    parser.add_argument("--max_tokens", type=int, default=64)
    # Beam's default would download its Prism runner.
    parser.add_argument("--runner", default="FnApiRunner")
    arguments, beam_flags = parser.parse_known_args(argv)

    handler = ChatModelHandler(arguments.model, arguments.chat_template, return_errors=True)
    sampling = {"max_tokens": arguments.max_tokens, "temperature": 0}
    options = PipelineOptions(beam_flags, runner=arguments.runner)
    with handler, beam.Pipeline(options=options) as pipeline:
        replies, failures = (
            pipeline
            | beam.io.ReadFromText(arguments.input)
            | beam.Map(str.strip, "\ufeff \t\r")  # editors on Windows start a file with U+FEFF
            | beam.Filter(bool)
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
