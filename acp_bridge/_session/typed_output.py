"""`output=`: telling the model which JSON to end with, and reading its answer."""

import json
import re
import signal
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import Any, Self, TypeAlias

import anyio
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json

from acp_bridge._model.content import Block
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.types import OutputT
from acp_bridge._model.values import has_more_values, valid_text
from acp_bridge._util import schema_check_main

OutputSpec: TypeAlias = type[OutputT] | TypeAdapter[OutputT] | Mapping[str, Any]
_Validate = Callable[[str], Awaitable[Any]]

_CHECK_PROCESSOR_SECONDS = 3
_CHECK_SECONDS = 30
_SHOWN_PROBLEMS = 10
_PROBLEM_CHARS = 300
_MOST_SCHEMA_VALUES = 10_000
_MOST_MIXED_ITEMS = 500
_MOST_ANSWER_VALUES = 200_000
# A JSON string cannot hold a line break, so a fence that ends a line is never inside one. A fence
# that is never closed matches to the end of the text, or each later one would be searched again.
_FENCE = re.compile(
    r"`{3,}+(?:[a-zA-Z]++\d?(?=[\s{\[]))?(?P<code>.*?)(?:(?<!`)(?P<end>`{3,}+)[ \t\r]*+$|\Z)",
    re.DOTALL | re.MULTILINE,
)
# The keywords whose schemas apply to the same value as the schema that holds them.
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")


class Mismatch(Exception):
    """An answer is not what was asked for. The text is for the model as much as for people."""


@dataclass(frozen=True)
class OutputFormat:
    schema: dict[str, Any]
    """Plain JSON, from which `of` makes an equivalent format on another host."""
    _validate: _Validate

    @classmethod
    def of(cls, spec: object) -> Self:
        if isinstance(spec, Mapping):
            return cls(*_from_schema(spec))
        if isinstance(spec, str | bytes):
            message = "output must be a type, or a JSON Schema as a dict. Parse the text first."
            raise BridgeError("invalid_argument", message)
        return cls(*_from_type(spec))

    def as_data(self) -> Self:
        """Checks the same, and gives the JSON itself. A type's value may be one that JSON lacks."""

        async def validate(text: str) -> Any:
            await self._validate(text)
            return from_json(text)

        return replace(self, _validate=validate)

    def request(self) -> Block:
        """What rides behind the prompt."""
        text = (
            "\nWhen you have finished, your last message must be one JSON value that fits this "
            f"JSON Schema, and nothing else:\n{json.dumps(self.schema, ensure_ascii=False)}"
        )
        return {"type": "text", "text": valid_text(text)}

    async def read(self, answer: str) -> Any:
        """The value in a message, which may be in a code fence. Of several, the last counts."""
        return await self._validate(_json_in(answer))


def _json_in(answer: str) -> str:
    text = answer.strip("\ufeff \t\r\n")
    if not text:
        raise Mismatch("There was no answer.")
    if has_more_values(text, _MOST_ANSWER_VALUES):
        raise Mismatch(f"It has more than {_MOST_ANSWER_VALUES:,} JSON values.")
    fenced = [fence["code"] for fence in _FENCE.finditer(text) if fence["end"]]
    for candidate in (text, *reversed(fenced)):
        if not _syntax_error(candidate):
            return candidate
    raise Mismatch(f"It is not JSON: {_syntax_error(fenced[-1] if fenced else text)}.")


def _syntax_error(text: str) -> str | None:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError as error:
        return str(error)
    return None


def _from_type(spec: Any) -> tuple[dict[str, Any], _Validate]:
    try:
        adapter = spec if isinstance(spec, TypeAdapter) else TypeAdapter(spec)
        schema = adapter.json_schema()
    except (PydanticUserError, TypeError, NameError) as error:
        raise BridgeError(
            "invalid_argument",
            "output must be a type that pydantic can read from JSON, or a JSON Schema as a dict. "
            f"{str(error).splitlines()[0]}",
        ) from None

    async def validate(text: str) -> Any:
        try:
            return adapter.validate_json(text)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_context=False, include_input=False)
            raise _mismatch((each["loc"], each["msg"]) for each in problems) from None

    return schema, validate


def _from_schema(given: Mapping[str, Any]) -> tuple[dict[str, Any], _Validate]:
    # Imported here, as they take longer to load than all the rest.
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        document = json.dumps(dict(given), allow_nan=False)
        if has_more_values(document, _MOST_SCHEMA_VALUES):
            message = f"output has more than {_MOST_SCHEMA_VALUES:,} JSON values. Simplify it."
            raise BridgeError("invalid_argument", message)
        schema = json.loads(document, object_hook=_check_arrays)
        dialect = validator_for(schema, default=Draft202012Validator)
        dialect.check_schema(schema)
        root = Resource.from_contents(schema, default_specification=DRAFT202012)
        _check_references(root, Registry().resolver_with_root(root))
    except SchemaError as error:
        problem = f"At {_path(error.absolute_path)}: {error.message[:_PROBLEM_CHARS]}."
    except CycleError:
        problem = "A $ref leads back to itself for the same value, so checking would never end."
    except Unresolvable as error:
        problem = f"Its $ref {quote(error.ref)} is not in it. Put what it refers to under $defs."
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        problem = f"{error}."
    else:
        return schema, partial(_validate_in_child, schema)
    raise BridgeError("invalid_argument", f"output is not a valid JSON Schema. {problem}")


def _check_arrays(fields: dict[str, Any]) -> dict[str, Any]:
    """To find duplicates in an array that it cannot sort, `check_schema` compares every pair."""
    for value in fields.values():
        is_long = isinstance(value, list) and len(value) > _MOST_MIXED_ITEMS
        if is_long and {type(item) for item in value} not in ({str}, {int}):
            message = (
                f"output has an array of more than {_MOST_MIXED_ITEMS} items that are not all "
                "strings or all integers. Split it with anyOf or allOf."
            )
            raise BridgeError("invalid_argument", message)
    return fields


async def _validate_in_child(schema: dict[str, Any], text: str) -> Any:
    """The value in `text`. `schema_check_main` says why this takes a process."""
    request = {
        "schema": schema,
        "answer": text,
        "seconds": _CHECK_PROCESSOR_SECONDS,
        "most_problems": _SHOWN_PROBLEMS,
        "sys_path": [str(entry) for entry in sys.path],
    }
    try:
        # The shield lets a turn that is cancelled after its answer still have its result.
        with anyio.fail_after(_CHECK_SECONDS, shield=True):
            child = await anyio.run_process(
                [sys.executable, "-I", schema_check_main.__file__],
                input=json.dumps(request).encode(),
                check=False,
                start_new_session=True,  # The terminal's Ctrl-C is for the host.
            )
    except TimeoutError:
        raise _too_slow(f"{_CHECK_SECONDS} s") from None
    except OSError as error:
        raise _unchecked(str(error)) from None
    if sys.platform != "win32" and child.returncode == -signal.SIGPROF:
        raise _too_slow(f"{_CHECK_PROCESSOR_SECONDS} s of processor time")
    if child.returncode != 0:
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise _unchecked(last_line or f"exit status {child.returncode}")
    problems = json.loads(child.stdout)
    if problems:
        raise _mismatch(problems)
    return from_json(text)


def _too_slow(limit: str) -> Mismatch:
    return Mismatch(
        f"Checking it against the schema took more than {limit}. "
        "A pattern may be backtracking on a string that does not match it."
    )


def _unchecked(cause: str) -> Mismatch:
    return Mismatch(f"It could not be checked against the schema: {_shortened(cause)}.")


def _check_references(root: Any, root_resolver: Any) -> None:
    """Now, since the validator would meet a bad one only after the turn has been paid for.

    Raises `Unresolvable`, or `CycleError` if a schema applies itself to the value that it checks.
    """
    applies = TopologicalSorter[int]()
    pending = [(root, root_resolver)]
    while pending:
        resource, resolver = pending.pop()
        schema = resource.contents
        if not isinstance(schema, dict):
            continue
        if "$ref" in schema:
            applies.add(id(schema), id(resolver.lookup(schema["$ref"]).contents))
        for keyword in schema.keys() & _SAME_VALUE:
            parts = schema[keyword] if isinstance(schema[keyword], list) else [schema[keyword]]
            applies.add(id(schema), *map(id, parts))
        pending += [(part, resolver.in_subresource(part)) for part in resource.subresources()]
    applies.prepare()


def _mismatch(problems: Iterable[tuple[Iterable[str | int], str]]) -> Mismatch:
    shown = islice(problems, _SHOWN_PROBLEMS)
    return Mismatch(" ".join(f"At {_path(where)}: {_shortened(what)}." for where, what in shown))


def _shortened(text: str) -> str:
    """A message may quote a whole value, and then ends with what is wrong with it."""
    half = _PROBLEM_CHARS // 2
    return text if len(text) <= _PROBLEM_CHARS else f"{text[:half]}…{text[-half:]}"


def _path(parts: Iterable[str | int]) -> str:
    return "$" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
