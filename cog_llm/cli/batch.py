"""Run every row of a file through the model. The same command resumes an interrupted run."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ..batch.presets import PRESETS
from ..batch.reading.grid import TableHints
from ..batch.reading.source import FORMATS, Location
from ..config import Settings
from ..errors import InvalidArgument, brief
from .input_flags import add_input_flag, expand, read_input_flags

if TYPE_CHECKING:
    from ..batch.options import JobOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "rows",
        metavar="INPUT",
        help="a file, a data set's folder, hf://datasets/OWNER/NAME, or - for standard input",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="FILE.jsonl, .csv or .tsv")
    add_input_flag(parser, "a default for every row: any input, or n; seed is the job's")
    add = parser.add_argument_group("reading").add_argument
    add("--format", choices=FORMATS, help="default: by the file's name")
    add("--encoding", metavar="NAME", help="default: UTF-8, UTF-16 or Windows-1252, as it looks")
    add("--subset", metavar="NAME", help="a data set's subset (its config)")
    add("--split", metavar="NAME", help="a data set's split, if it has several")
    add = parser.add_argument_group("tables (by default, all is found from the file)").add_argument
    add("--header-line", type=int, metavar="N", help="counted from 1; 0 if there is no header")
    add("--delimiter", metavar="CHAR", help="one character, or the word tab")
    add("--quoting", choices=("on", "off"), help="whether quotes enclose cells, or are only text")
    add("--repeated-header", choices=("keep", "skip"), help="for a row that equals the header")
    add("--sheet", metavar="NAME", help="a workbook's sheet")
    columns = parser.add_argument_group("columns")
    add = columns.add_mutually_exclusive_group().add_argument
    add("--prompt-column", metavar="NAME", help="default: prompt, or messages")
    add("--template", metavar="TEXT", help="make the prompt from {columns}; @FILE reads a file")
    add = columns.add_argument
    add("--id-column", metavar="NAME", help="default: id, or else the row's number")
    add(
        "--data-column",
        action="append",
        default=[],
        metavar="NAME",
        help="only copy this column, though it has the name of an input",
    )
    add("--preset", choices=PRESETS, help="an evaluation set's columns and settings")
    add(
        "--export", type=Path, metavar="FILE", help="also write the JSON for the preset's evaluator"
    )
    add = parser.add_argument_group("a part of the input").add_argument
    add("--start", type=int, default=0, metavar="ROW", help="the first row, counted from 0")
    add("--end", type=int, metavar="ROW", help="the first row to leave out")
    add("--shard", default="0/1", metavar="I/N", help="part I of N of those rows, counted from 0")


def read_options(arguments: argparse.Namespace) -> "JobOptions":
    from ..batch.index import Selection
    from ..batch.options import JobOptions
    from ..batch.overrides import NAMES, check_defaults
    from ..batch.plain import Columns
    from ..batch.template import Template

    shard = re.fullmatch(r"(\d{1,9})/(\d{1,9})", arguments.shard.strip())
    if not shard:
        raise InvalidArgument(f"--shard takes I/N, such as 0/4, not {brief(arguments.shard)}.")
    template = None if arguments.template is None else Template(expand(arguments.template))
    check_defaults(defaults := read_input_flags(arguments.input, NAMES))
    hints = TableHints(
        arguments.header_line,
        "\t" if arguments.delimiter in ("tab", r"\t") else arguments.delimiter,
        {"on": True, "off": False}.get(arguments.quoting),
        {"keep": True, "skip": False}.get(arguments.repeated_header),
        arguments.sheet,
    )
    return JobOptions(
        Location(
            arguments.rows,
            arguments.format,
            arguments.encoding,
            arguments.subset,
            arguments.split,
            hints,
        ),
        arguments.output,
        defaults,
        Columns(
            arguments.id_column, arguments.prompt_column, template, tuple(arguments.data_column)
        ),
        Selection(arguments.start, arguments.end, int(shard[1]), int(shard[2])),
        arguments.preset,
        arguments.export,
    )


async def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from ..batch.job import run_job
    from ..llm import LLM

    options = read_options(arguments)
    llm = LLM(settings)
    try:
        progress = await run_job(options, llm)
    finally:
        await llm.close()
    return 1 if progress.failed else 0
