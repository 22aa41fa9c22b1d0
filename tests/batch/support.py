import csv
import json
from contextlib import ExitStack
from pathlib import Path

from cog_llm import cli
from cog_llm.batch.job import run_job
from cog_llm.batch.reading.options import InputOptions
from cog_llm.batch.reading.source import RowSource
from cog_llm.cli.batch import read_options
from tests.support.scripted_triton import tokens
from tests.support.tiny_tokenizer import EOS, SPECIALS

OUT = Path("out.jsonl")
RESUME = Path("out.jsonl.resume")


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(name, content):
    content = jsonl(content) if isinstance(content, list) else content
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def records(name, content=None, **options):
    if content is not None:
        write(name, content)
    with ExitStack() as cleanup:
        return list(RowSource(InputOptions(name, **options), ["prompt"], cleanup).records())


def cells(name, content=None, **options):
    found = records(name, content, **options)
    assert not [record.problem for record in found if record.problem]
    return [record.cells for record in found]


def prompts(name, content=None, **options):
    return [row["prompt"] for row in cells(name, content, **options)]


def files():
    """Everything in the working folder, to show that a refusal changed nothing."""
    return {path: path.read_bytes() for path in Path().iterdir()}


def numbered(count):
    return [{"id": f"r{n}", "prompt": f"say {n}"} for n in range(count)]


def results(path=OUT):
    if Path(path).read_bytes().startswith(b"\xef\xbb\xbfid"):
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file, delimiter="," if str(path).endswith("csv") else "\t"))
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def echo(body):
    """The prompt's own words, so that a reply shows which row it belongs to."""
    words = [token for token in body["input_ids"] if token >= len(SPECIALS)]
    return tokens(*[*words, EOS][: body["request_output_len"]])


class Batch:
    def __init__(self, triton, llm):
        self.triton, self.llm = triton, llm
        triton.script, triton.status = echo, 200

    async def __call__(self, source, *flags, output=OUT, llm=None):
        self.triton.requests.clear()
        arguments, _ = cli._parse(["batch", str(source), "-o", str(output), *map(str, flags)])
        self.progress = await run_job(read_options(arguments), llm or self.llm)
        return results(output)

    def text(self, body):
        return self.llm._pipeline.planner.prompts.chat.tokenizer.backend.decode(body["input_ids"])

    @property
    def asked(self):
        """The prompts that the engine got in the last run."""
        return sorted(self.text(body).strip() for body in self.triton.requests)


def said(lines):
    return [
        line["output"][0].strip() if "output" in line else line["error"]["code"] for line in lines
    ]
