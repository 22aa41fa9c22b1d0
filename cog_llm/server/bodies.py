"""The base of every request's JSON, and the mapping from pydantic's errors to our codes."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from ..errors import CogLLMError, InvalidArgument, UnsupportedOption, brief, suggest
from ..request.options import TYPES

Object = dict[str, Any]
# One error is enough, and a list may have millions.
Texts = Annotated[list[str], Field(fail_fast=True)]
Ids = Annotated[list[int], Field(fail_fast=True)]
Objects = Annotated[list[Object], Field(fail_fast=True)]

RAW_PROMPT: Object = {"prompt_template": "{prompt}", "system_prompt": ""}


def _describe_options(schema: Object, body: "type[Body]") -> None:
    """Add the options to the OpenAPI document."""
    schema["additionalProperties"] = False
    for name in sorted(body.options):
        schema["properties"][name] = TypeAdapter(TYPES[name].annotation | None).json_schema()


class Body(BaseModel):
    """A JSON object in a request. A null counts as left out, and an unknown field is refused."""

    model_config = ConfigDict(
        strict=True, allow_inf_nan=False, extra="allow", json_schema_extra=_describe_options
    )

    # Our inputs that it takes under their own names. `Inputs` checks them, as for every front end.
    options: ClassVar[frozenset[str]] = frozenset()
    # Fields that change nothing in a reply.
    harmless: ClassVar[frozenset[str]] = frozenset()
    # Fields that we cannot honour, each with the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @classmethod
    @cache
    def names(cls) -> frozenset[str]:
        """Return the names of its fields and options."""
        return cls.options.union(field.alias or name for name, field in cls.model_fields.items())

    @classmethod
    def read(cls, given: Object, where: str = "") -> Self:
        """Validate an object, or raise a coded error. `where` is its place in a larger body."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _coded(error, where) from None

    def given_options(self) -> Object:
        return dict(self.model_extra or {})

    @model_validator(mode="before")
    @classmethod
    def _keep_known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        names = cls.names()
        kept = {}
        for name, value in given.items():
            if value is None or (name in cls.harmless and name not in names):
                continue
            if name in names:
                kept[name] = value
            elif name not in cls.unsupported:
                problem = f"Unknown parameter {brief(name)}. {suggest(name, names)}"
                raise _field_error("unknown", name, problem)
            elif value not in cls.unsupported[name]:
                problem = f"This server cannot honour {name}. Leave it out."
                raise _field_error("unsupported", name, problem)
        return kept


def _field_error(kind: Any, name: str, problem: str) -> PydanticCustomError:
    name = name[:100].encode(errors="replace").decode()  # it may have half of a surrogate pair
    return PydanticCustomError(kind, "{problem}", {"name": name, "problem": problem})


def _coded(error: ValidationError, where: str) -> CogLLMError:
    problems = error.errors(include_input=False)
    # Of the forms that a field may take, the one that got furthest was meant.
    alike = [each for each in problems if each["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(alike, key=lambda each: len(each["loc"]))
    # A union adds the name of each form to the path, such as `str` or `list[int]`.
    path = [step for step in map(str, problem["loc"]) if step.isidentifier() and step != "str"]

    if problem["type"] in ("unknown", "unsupported"):
        path.append(problem["ctx"]["name"])
        detail = problem["msg"]
    else:
        detail = f"{path[-1]}: {problem['msg']}."
    outer = [where, *path[:-1]] if where else path[:-1]
    if outer:
        detail = f"In {'.'.join(outer)}: {detail}"
    kind = UnsupportedOption if problem["type"] == "unsupported" else InvalidArgument
    return kind(detail, where or path[0])
