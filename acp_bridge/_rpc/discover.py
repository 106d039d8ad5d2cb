"""The OpenRPC document, made from the models that check the requests and carry the results."""

from functools import cache
from typing import Any, Literal, Union

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from acp_bridge import events
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._model.types import Elicitation, PermissionRequest
from acp_bridge._model.values import Value
from acp_bridge._rpc import params, wire
from acp_bridge._rpc.methods import RPC_METHODS, RpcMethod
from acp_bridge._version import __version__

_KINDS = params.kinds_in(events)


class EventParams(Value):
    session_id: str
    request_id: str | float | None
    event: Union[_KINDS]  # type: ignore[valid-type]  # noqa: UP007


class SnapshotChangedParams(Value):
    session_id: str
    snapshot: Snapshot


class QuestionWithdrawnParams(Value):
    id: str


_TO_CLIENT = {
    "event": EventParams,
    "snapshot_changed": SnapshotChangedParams,
    "question_withdrawn": QuestionWithdrawnParams,
    "request_permission": PermissionRequest,
    "request_elicitation": Elicitation,
}
"""OpenRPC has no place for these, so they go under `x-client-methods`."""


class _Generator(GenerateJsonSchema):
    def callable_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "null"}  # JSON cannot carry a function


DISCOVER = "rpc.discover"


async def discover(*unused: object) -> dict[str, Any]:
    return _document()


ALL_METHODS = RPC_METHODS | {
    DISCOVER: RpcMethod(discover, params.Params, dict[str, Any], "This document.")
}


@cache
def _document() -> dict[str, Any]:
    taken: Literal["validation"] = "validation"
    given: Literal["serialization"] = "serialization"
    types: list[tuple[str, JsonSchemaMode, Any]] = [
        *((name, taken, method.params) for name, method in ALL_METHODS.items()),
        *((name, given, method.result) for name, method in ALL_METHODS.items()),
        *((name, given, model) for name, model in _TO_CLIENT.items()),
        ("error", given, wire.ErrorData),
    ]
    found, shared = TypeAdapter.json_schemas(
        [(name, mode, TypeAdapter(type_)) for name, mode, type_ in types],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Generator,
    )
    schemas = shared["$defs"]
    del schemas["Provider"]["properties"]["around_process"]
    models = {name: found[name, taken]["$ref"].rpartition("/")[2] for name in ALL_METHODS}
    return {
        "openrpc": "1.3.2",
        "info": {"title": "acp-bridge", "version": __version__},
        "methods": [
            {
                "name": name,
                "summary": method.summary,
                "paramStructure": "by-name",
                "params": _descriptors(schemas[models[name]]),
                "result": {"name": "result", "schema": found[name, given]},
            }
            for name, method in ALL_METHODS.items()
        ],
        "components": {
            "schemas": {name: s for name, s in schemas.items() if name not in models.values()}
        },
        "x-client-methods": {name: found[name, given] for name in _TO_CLIENT},
        "x-error-data": found["error", given],
    }


def _descriptors(model: dict[str, Any]) -> list[dict[str, Any]]:
    """OpenRPC wants the required parameters first."""
    required = model.get("required", ())
    descriptors = [
        {"name": name, "required": name in required, "schema": schema}
        for name, schema in model["properties"].items()
    ]
    return sorted(descriptors, key=lambda descriptor: not descriptor["required"])
