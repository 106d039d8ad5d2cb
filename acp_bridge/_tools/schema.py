"""Bringing a tool's JSON schema to the form that every model's API takes."""

import json
from typing import Any

from acp_bridge._model.values import objects


def give_arrays_items(schema: dict[str, Any]) -> None:
    """Rewrite each tuple in place, since OpenAI refuses an array that has no `items`.

    The order of a tuple's types moves to its description. Calls are still checked against it.
    """
    for part in _parts(schema):
        give_arrays_items(part)
    if schema.get("type") != "array":
        return
    in_order = schema.pop("prefixItems", [])
    choices: list[Any] = []
    for item in [*in_order, *objects([schema.get("items")])]:
        if item not in choices:
            choices.append(item)
    if len(choices) > 1:
        order = f"Its items are, in this order: {json.dumps(in_order)}"
        schema["description"] = f"{schema.get('description', '')} {order}".lstrip()
        schema["items"] = {"anyOf": choices}
    else:
        schema["items"] = choices[0] if choices else {}


def _parts(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """The schemas within it. A default or an example may look like one, and is left alone."""
    parts = [schema.get("items"), schema.get("additionalProperties")]
    for key in ("$defs", "properties", "patternProperties"):
        parts += schema.get(key, {}).values()
    for key in ("allOf", "anyOf", "oneOf", "prefixItems"):
        parts += schema.get(key, ())
    return objects(parts)
