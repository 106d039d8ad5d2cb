"""Finding an agent's own read, write, shell and MCP tools among the schemas in its request."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ._steps import Action, McpCall, ReadFile, Shell, SubAgent, ToolCall

Json = dict[str, Any]

# Where each API keeps a tool's JSON schema.
_SCHEMA_KEYS = ("parameters", "input_schema", "parametersJsonSchema")
_COMMAND = re.compile(r"command|cmd|script")
_PATH = re.compile(r"(file|absolute|target)?(path|file|filename)")
_CONTENT = re.compile(r"(file)?(contents?|text)")
_RUNS = re.compile(r"bash|shell|exec|terminal|command|run")
_READS = re.compile(r"read|view")
_WRITES = re.compile(r"write|create|save")
_DELEGATES = re.compile(r"(invoke_|spawn_|sub_?)?agent|task")
_TASK = re.compile(r"prompt|message")


def find_call(body: Json, step: Action) -> ToolCall | None:
    """The call that plays a step, or None if the request offers no tool for it."""
    schemas = dict(_schemas(body.get("tools")))
    if isinstance(step, McpCall):
        wanted = re.compile(f"{_plain(step.server)}.*{_plain(step.tool)}$")
        name = next((name for name in schemas if wanted.search(_plain(name))), None)
        return ToolCall(name, step.arguments) if name else None
    if isinstance(step, SubAgent):
        return _delegate(schemas, step.prompt)
    if isinstance(step, ReadFile):
        return _call(schemas, _READS.search, {_PATH: os.fspath(step.path)})
    if isinstance(step, Shell):
        return _call(schemas, _RUNS.search, {_COMMAND: step.command})
    return _call(schemas, _WRITES.search, {_PATH: os.fspath(step.path), _CONTENT: step.content})


def _delegate(schemas: Mapping[str, Json], prompt: str) -> ToolCall | None:
    call = _call(schemas, _DELEGATES.fullmatch, {_TASK: prompt})
    if not call:
        return None
    arguments = dict(call.arguments)
    if "run_in_background" in schemas[call.name]["properties"]:
        arguments["run_in_background"] = False
    if "subagent_type" in arguments:  # opencode requires one, and its schema lists none
        arguments["subagent_type"] = "general"
    return ToolCall(call.name, arguments)


def call_with_examples(body: Json, name: str) -> ToolCall:
    """A call to one of the request's tools, with any values that fit its schema."""
    return ToolCall(name, example_of(dict(_schemas(body.get("tools")))[name]))


def _call(
    schemas: Mapping[str, Json],
    sounds_right: Callable[[str], object],
    values: Mapping[re.Pattern[str], str],
) -> ToolCall | None:
    """A call to the tool with the shortest fitting name that has a parameter for each value."""
    for name in sorted((name for name in schemas if sounds_right(name.lower())), key=len):
        properties = schemas[name].get("properties", {})
        given: dict[str, Any] = {}
        for pattern, value in values.items():
            if key := next((key for key in properties if pattern.fullmatch(_plain(key))), None):
                is_list = str(properties[key].get("type")).lower() == "array"
                given[key] = ["sh", "-c", value] if is_list else value
        if len(given) == len(values):
            required = schemas[name].get("required", ())
            rest = {key: example_of(properties.get(key, {})) for key in required}
            return ToolCall(name, rest | given)
    return None


def _schemas(value: Any) -> Iterator[tuple[str, Json]]:
    """Each tool's name and schema, however the API nests them."""
    if isinstance(value, list):
        for item in value:
            yield from _schemas(item)
    elif isinstance(value, dict):
        schema = next((value[key] for key in _SCHEMA_KEYS if key in value), None)
        if isinstance(value.get("name"), str) and isinstance(schema, dict):
            yield value["name"], schema
        else:
            yield from _schemas(list(value.values()))


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def example_of(schema: Json) -> Any:
    """A value that fits a JSON schema, for side requests that ask for structured output."""
    if "enum" in schema:
        return schema["enum"][0]
    kind = str(schema.get("type")).lower()
    if kind == "object":
        return {name: example_of(part) for name, part in schema.get("properties", {}).items()}
    return {"string": "Stub", "integer": 1, "number": 1, "boolean": False, "array": []}.get(kind)
