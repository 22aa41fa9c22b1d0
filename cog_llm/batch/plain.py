"""Plain rows: a prompt, an id, inputs that override the job's, and columns to carry along."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..errors import (
    BadPromptTemplate,
    BadRow,
    CogLLMError,
    InvalidSchema,
    PromptRequired,
    UnreadableInput,
    UnsupportedOption,
    brief,
)
from ..llm import LLM
from ..request.merging import is_only_shared, merged
from ..request.options import SAMPLES
from ..request.results import TokenLogprob
from ..system.log import logger
from ..text.tokenizer import Tokenizer
from .column_hints import advice, listed
from .layouts import Outcome
from .overrides import PROMPTS, read_cell, read_value
from .reading.records import Object, is_blank, loose, no_such_column
from .reading.source import RowSource
from .rows import Answer, Form, Row, RowRequest
from .template import Template

# A column with one of these names is carried as input_NAME.
_RESULT_KEYS = {"id", "output", "finish_reason", "finish_reasons", "usage", "seed", "error"}
_RESULT_KEYS |= {"tool_calls", "model_input"}

# Data sets use these names for their answers. A file that keeps its prompt under another name was
# not written for us, so there they are data.
_OFTEN_DATA = {"choices": "guided_choice", "regex": "guided_regex", "logprobs": None}

_loose = lru_cache(maxsize=4096)(loose)


@dataclass(frozen=True, slots=True)
class Columns:
    """Which columns have a meaning. Names match whatever their case and spacing."""

    id: str | None = None
    prompt: str | None = None
    template: Template | None = None
    data: tuple[str, ...] = ()  # never read as inputs
    also_needed: tuple[str, ...] = ()

    @property
    def for_prompt(self) -> list[str]:
        if self.template:
            return self.template.columns
        return [self.prompt] if self.prompt else list(PROMPTS)

    def needs(self) -> list[list[str]]:
        """Of each list, the input must have one."""
        prompt = [f.columns for f in self.template.fields] if self.template else [self.for_prompt]
        return prompt + [[name] for name in (self.id, *self.data, *self.also_needed) if name]


class PlainForm(Form):
    name = "plain"

    def __init__(
        self,
        columns: Columns,
        defaults: Object,
        input_names: Collection[str],
        *,
        is_table: bool,
        shows_model_input: bool,
    ) -> None:
        self._columns = columns
        self._defaults = defaults
        self._is_table = is_table
        self._shows_model_input = shows_model_input
        self._id = loose(columns.id or "id")
        taken = {self._id, *map(loose, columns.data)}
        self._passed_over: set[str] = set()
        if columns.template or columns.prompt:
            taken |= {*PROMPTS, *map(loose, columns.for_prompt)}
            self._passed_over = _OFTEN_DATA.keys() - taken
        taken |= self._passed_over
        self._inputs = set(input_names) - taken

    def id_column(self, cells: Object) -> str | None:
        return next((name for name in cells if _loose(name) == self._id), None)

    def check_columns(self, source: RowSource) -> None:
        seen: dict[str, str] = {}
        missing = self._columns.needs()
        problem = None
        for record in source.records():
            if record.problem:
                problem = problem or f"{source.name}, {record.place}: {record.problem}"
            seen |= {_loose(name): name for name in record.cells}
            missing = [names for names in missing if not seen.keys() & map(_loose, names)]
            if not missing:
                return
        if seen:
            raise no_such_column(source.name, missing[0], seen.values())
        raise UnreadableInput(
            f"No row can be read. {problem}" if problem else f"{source.name} has no rows."
        )

    def describe(self, columns: Mapping[str, Row]) -> None:
        overriding = sorted({*map(_loose, columns)} & self._inputs - set(PROMPTS))
        if overriding:
            logger.info(
                "Columns that set inputs: %s. To only copy one, give --data-column.",
                ", ".join(overriding),
            )
        used = {_loose(name) for names in self._columns.needs() for name in names}
        used |= {self._id, *self._inputs}
        copied = [name for name in columns if _loose(name) not in used]
        if copied:
            logger.info("Columns that are only copied: %s.", listed(copied))
        for name in copied:
            key = _loose(name)
            row = columns[name]
            if key in self._passed_over:
                other = f"name it {_OFTEN_DATA[key]}" if _OFTEN_DATA[key] else "give it with -i"
                logger.warning("The column %s is only copied. To set that input, %s.", key, other)
            elif hint := advice(key, row.cells[name], self._inputs):
                where = f", first on {row.place}," if row.index else ""
                text = "The column %s%s is only copied. %s If it is data, give --data-column."
                logger.warning(text, brief(name), where, hint)
        template = self._columns.template
        if template and (braces := dict.fromkeys(template.unfilled())):
            logger.warning(
                "These braces in --template are not filled, and go to the model: %s. A column's "
                "name goes in single braces.",
                listed(braces),
            )

    def request(self, row: Row, job_seed: int | None) -> RowRequest:
        inputs = row.seeded(job_seed) | merged(self._defaults, self._own_inputs(row))
        return RowRequest(row, inputs, int(SAMPLES.check("n", inputs.pop("n", 1))))

    def _own_inputs(self, row: Row) -> Object:
        cells: Object = {}
        for name, value in row.cells.items():
            key = _loose(name)
            if key in cells and (key in self._inputs or key == self._id):
                raise BadRow(f"Two keys mean {brief(key)}. Keep one.")
            cells[key] = value
        own = {}
        for name in sorted(cells.keys() & self._inputs):
            value = cells[name]
            # A table cannot tell empty from absent. A stop, though, may well be a line break.
            if self._is_table and value.strip(" " if name.startswith("stop") else None):
                own[name] = read_cell(name, value)
            elif not self._is_table and (value := read_value(name, value)) is not None:
                own[name] = value
        if self._columns.template:
            own["prompt"] = self._columns.template.fill(cells)
        elif self._columns.prompt:
            value = cells.get(_loose(self._columns.prompt))
            own["messages" if isinstance(value, list) else "prompt"] = value
        if is_blank(own.get("prompt")) and own.get("messages") in (None, []):
            names = " or ".join(map(brief, self._columns.for_prompt))
            raise PromptRequired(f"The row has nothing under {names}.")
        return own

    async def answer(self, llm: LLM, request: RowRequest) -> Answer:
        replies = await llm.prepare([request.inputs], request.samples, wait=True)
        results = await replies.results()
        usage = replies.usage()
        reasons = [result.finish_reason for result in results]
        line: Object = {"id": request.row.id, "output": [result.text for result in results]}
        line["finish_reason"] = "length" if "length" in reasons else reasons[0]
        if llm.info.thinks or any(result.reasoning_token_count for result in results):
            # Many data sets have a column of this name, and it keeps it.
            taken = set(map(_loose, request.row.cells))
            for name in ("reasoning", "answer"):
                key = f"output_{name}" if name in taken else name
                line[key] = [getattr(result, name) for result in results]
        if request.samples > 1:
            line["finish_reasons"] = reasons
        if any(result.tool_calls for result in results):
            line["tool_calls"] = [[call.as_openai() for call in r.tool_calls] for r in results]
        line |= {"usage": usage, "seed": results[0].seed if "seed" in request.inputs else None}
        tokenizer = llm.info.tokenizer
        if tokenizer:
            if request.inputs.get("logprobs") is not None:
                line["logprobs"] = [_listed(tokenizer, result.logprobs) for result in results]
            if request.inputs.get("prompt_logprobs"):
                line["prompt_logprobs"] = _listed(tokenizer, results[0].prompt_logprobs)
        if self._shows_model_input:
            line["model_input"] = replies.prompts[0].text or request.inputs.get("prompt") or ""
        return Answer(Outcome(line, self._carried(request.row, line)), usage)

    def failure(self, row: Row, error: Object) -> Outcome:
        return Outcome({"id": row.id, "error": error}, self._carried(row, ()))

    def is_jobs_fault(self, row: Row, error: CogLLMError) -> bool:
        if not isinstance(error, UnsupportedOption | InvalidSchema | BadPromptTemplate):
            return False
        return is_only_shared(error.param, self._defaults, map(_loose, row.cells))

    def _carried(self, row: Row, results: Collection[str]) -> Object:
        carried = {}
        for name, value in row.cells.items():
            key = _loose(name)
            if key == self._id or (key == "seed" and key in self._inputs):
                continue
            is_taken = key in _RESULT_KEYS or key in results
            if key in self._inputs and not is_taken:
                name = key
            elif is_taken:
                name = f"input_{key}"
                while name in row.cells or name in carried:
                    name = f"input_{name}"
            carried[name] = value
        return carried


def _listed(tokenizer: Tokenizer, tokens: Sequence[TokenLogprob]) -> list[Object]:
    def entry(token_id: int, logprob: float | None) -> Object:
        return {"id": token_id, "token": tokenizer.spell(token_id), "logprob": logprob}

    return [entry(t.id, t.logprob) | {"top_logprobs": [entry(*p) for p in t.top]} for t in tokens]
