"""The base of every request's JSON. It checks the dialect's own fields, and passes options on."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from ..errors import InvalidArgument, UnsupportedOption, brief, suggest
from ..request.options import TYPES

Object = dict[str, Any]
# One error is enough, and a list may have millions.
Texts = Annotated[list[str], Field(fail_fast=True)]
Ids = Annotated[list[int], Field(fail_fast=True)]
Objects = Annotated[list[Object], Field(fail_fast=True)]

RAW_PROMPT: Object = {"prompt_template": "{prompt}", "system_prompt": ""}


def invalid_field(name: object, problem: str) -> InvalidArgument:
    return InvalidArgument(f"{name}: {problem}.", str(name))


def _describe_options(schema: Object, body: "type[Body]") -> None:
    schema["additionalProperties"] = False
    for name in sorted(body.options):
        schema["properties"][name] = TypeAdapter(TYPES[name].annotation | None).json_schema()


class Body(BaseModel):
    model_config = ConfigDict(
        strict=True, allow_inf_nan=False, extra="allow", json_schema_extra=_describe_options
    )

    options: ClassVar[frozenset[str]] = frozenset()  # of the table, under their own names
    harmless: ClassVar[frozenset[str]] = frozenset()  # fields that change nothing in a reply
    # Fields that we cannot honour, each with the values that ask for nothing.
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @classmethod
    @cache
    def names(cls) -> frozenset[str]:
        return cls.options.union(cls.model_fields)

    @classmethod
    def read(cls, given: Object) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first, *others = error.errors(include_input=False)
            # Of the forms that a field may take, the one that got furthest was meant.
            alike = [first, *(other for other in others if other["loc"][0] == first["loc"][0])]
            problem = max(alike, key=lambda each: len(each["loc"]))
            raise invalid_field(problem["loc"][0], problem["msg"]) from None

    @classmethod
    def read_in(cls, where: str, given: Object) -> Self:
        """For an object inside a body, such as `tools[0]`."""
        try:
            return cls.read(given)
        except (InvalidArgument, UnsupportedOption) as error:
            raise type(error)(f"In {where}: {error.detail}", where) from None

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {k: v for k, v in given.items() if v is not None}
        names = cls.names()
        for name in kept.keys() - names - cls.harmless:
            if name not in cls.unsupported:
                hint = suggest(name, names)
                raise InvalidArgument(f"Unknown parameter {brief(name)}. {hint}", name[:100])
            if kept[name] not in cls.unsupported[name]:
                raise UnsupportedOption(f"This server cannot honour {name}. Leave it out.", name)
        return {name: value for name, value in kept.items() if name in names}

    def given_options(self) -> Object:
        return dict(self.model_extra or {})
