"""The OpenAPI document that `cog build` would write, made from the predictor's signature.

Cog's server validates inputs and streams only if it finds this document, and the program that
normally writes it needs Docker.
"""

import inspect
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from cog import Path
from cog.input import FieldInfo

Schema = dict[str, Any]

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
_KEYWORDS = {"description": "description", "ge": "minimum", "le": "maximum"}


def input_schemas(run: Callable[..., Any]) -> dict[str, Schema]:
    parameters = [p for p in inspect.signature(run).parameters.values() if p.name != "self"]
    return {p.name: _input_schema(p) | {"x-order": order} for order, p in enumerate(parameters)}


def _input_schema(parameter: inspect.Parameter) -> Schema:
    given = parameter.default
    field = given if isinstance(given, FieldInfo) else FieldInfo(default=given)
    schema = _titled(parameter.name, _type_schema(parameter.annotation))
    for name, keyword in (_KEYWORDS | {"deprecated": "deprecated"}).items():
        if getattr(field, name) is not None:
            schema[keyword] = getattr(field, name)
    return schema | {"default": field.default}


def _type_schema(annotation: Any) -> Schema:
    if get_origin(annotation) is list:
        return {"type": "array", "items": _type_schema(get_args(annotation)[0])}
    if annotation is Path:
        return {"type": "string", "format": "uri"}
    if not isinstance(annotation, UnionType):
        return {"type": _TYPES[annotation]}
    nullable = {"nullable": True} if NoneType in get_args(annotation) else {}
    members = [_type_schema(m) | nullable for m in get_args(annotation) if m is not NoneType]
    return members[0] if len(members) == 1 else {"anyOf": members} | nullable


def _titled(name: str, schema: Schema) -> Schema:
    return schema | {"title": name.replace("_", " ").title()}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(title: str, **properties: Schema) -> Schema:
    named = {k: v if "$ref" in v or "title" in v else _titled(k, v) for k, v in properties.items()}
    return {"title": title, "type": "object", "properties": named}


def _json(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}


def _operation(name: str, summary: str, reply: Schema, *, validates: bool = False) -> Schema:
    responses = {"200": {"description": "Successful Response", **_json(reply)}}
    if validates:
        responses["422"] = {"description": "Validation Error", **_json(_ref("HTTPValidationError"))}
    return {"operationId": name, "summary": summary, "responses": responses}


def _components(run: Callable[..., Any]) -> dict[str, Schema]:
    text, time = {"type": "string"}, {"type": "string", "format": "date-time"}
    location = {"anyOf": [text, {"type": "integer"}]}
    problem = _object(
        "ValidationError",
        loc={"title": "Location", "type": "array", "items": location},
        msg=text | {"title": "Message"},
        type=text | {"title": "Error Type"},
    )
    return {
        "Input": {"title": "Input", "type": "object", "properties": input_schemas(run)},
        "Output": {
            "title": "Output",
            "type": "array",
            "items": text,
            "x-cog-array-type": "iterator",
            "x-cog-array-display": "concatenate",
        },
        "PredictionRequest": _object("PredictionRequest", id=text, input=_ref("Input")),
        "PredictionResponse": _object(
            "PredictionResponse",
            **dict.fromkeys(("id", "version", "status", "error", "logs"), text),
            **dict.fromkeys(("created_at", "started_at", "completed_at"), time),
            input=_ref("Input"),
            output=_ref("Output"),
            metrics={"type": "object"},
        ),
        "Status": {
            "title": "Status",
            "description": "An enumeration.",
            "type": "string",
            "enum": ["starting", "processing", "succeeded", "canceled", "failed"],
        },
        "HTTPValidationError": _object(
            "HTTPValidationError", detail={"type": "array", "items": _ref("ValidationError")}
        ),
        "ValidationError": problem | {"required": ["loc", "msg", "type"]},
    }


def openapi_document(run: Callable[..., Any]) -> Schema:
    predict = _operation(
        "predict_predictions_post", "Predict", _ref("PredictionResponse"), validates=True
    ) | {
        "description": "Run a single prediction on the model",
        "requestBody": _json(_ref("PredictionRequest")),
        "x-cog-streaming": True,
    }
    prediction_id = {"name": "prediction_id", "in": "path", "required": True}
    cancel = _operation(
        "cancel_predictions__prediction_id__cancel_post", "Cancel", {}, validates=True
    ) | {"parameters": [prediction_id | {"schema": _titled("prediction_id", {"type": "string"})}]}
    return {
        "openapi": "3.0.2",
        "info": {"title": "Cog", "version": "dev"},
        "components": {"schemas": _components(run)},
        "paths": {
            "/": {"get": _operation("root__get", "Root", {})},
            "/health-check": {"get": _operation("healthcheck_health_check_get", "Healthcheck", {})},
            "/predictions": {"post": predict},
            "/predictions/{prediction_id}/cancel": {"post": cancel},
        },
    }
