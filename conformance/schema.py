"""Holds the messages that one side sent against the official ACP schema, read strictly."""

import json
from pathlib import Path

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match


def closed(schema):
    """No key beyond those that it declares. A schema that declares nothing stays open."""
    is_open = not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "properties"}
    return schema if is_open else {**schema, "unevaluatedProperties": False}


def tightened(schema):
    """The official schema admits any extra key, and any `other` variant, for later versions."""
    result = dict(schema)
    for keyword in ("allOf", "anyOf", "oneOf"):
        if keyword in schema:
            result[keyword] = [tightened(s) for s in schema[keyword] if s.get("title") != "other"]
    if "properties" in schema:
        result["properties"] = {k: closed(tightened(s)) for k, s in schema["properties"].items()}
    if "items" in schema:
        result["items"] = closed(tightened(schema["items"]))
    return result


def _exactly(**properties):
    properties["jsonrpc"] = {"const": "2.0"}
    return {"properties": properties, "required": [*properties], "additionalProperties": False}


class Schema:
    def __init__(self, sdk, sender="client"):
        receiver = "agent" if sender == "client" else "client"
        official = json.loads(Path(sdk, "schema/v1/schema.unstable.json").read_text())["$defs"]
        self._definitions = {name: tightened(part) for name, part in official.items()}
        self._calls, self._results = {}, {}
        for name, part in official.items():
            body, request_id = closed({"$ref": f"#/$defs/{name}"}), {"$ref": "#/$defs/RequestId"}
            method, side = part.get("x-method"), part.get("x-side")
            if side == sender and name.endswith("Response"):
                self._results[method] = _exactly(id=request_id, result=body)
            elif side == receiver and name.endswith("Request"):
                self._calls[method] = _exactly(id=request_id, method=True, params=body)
            elif side in (receiver, "protocol") and name.endswith("Notification"):
                self._calls[method] = _exactly(method=True, params=body)
        self._error = _exactly(id=request_id, error=closed({"$ref": "#/$defs/Error"}))

    def problem(self, message, answering=None):
        """What is wrong with a message, or None. `answering` is the method that it replies to."""
        method = message.get("method", answering)
        shapes = self._calls if "method" in message else self._results
        if not (shape := self._error if "error" in message else shapes.get(method)):
            return f"the schema has no {method}"
        validator = Draft202012Validator({**shape, "$defs": self._definitions})
        error = best_match(validator.iter_errors(message))
        return error and f"{method} at {error.json_path}: {error.message}"
