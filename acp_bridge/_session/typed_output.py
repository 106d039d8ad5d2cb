"""`output=`: telling the model which JSON to end with, and reading its answer. No I/O."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self, TypeAlias

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json

from acp_bridge._model.content import Block
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.types import OutputT
from acp_bridge._model.values import valid_text

OutputSpec: TypeAlias = type[OutputT] | TypeAdapter[OutputT] | Mapping[str, Any]

_SHOWN_PROBLEMS = 10
_PROBLEM_CHARS = 300
# A JSON string cannot hold a line break, so a fence that ends a line is never inside one.
_FENCE = re.compile(r"```(?:[a-zA-Z]+\d?(?=[\s{\[]))?(.*?)```+[ \t\r]*$", re.DOTALL | re.MULTILINE)


class Mismatch(Exception):
    """An answer is not what was asked for. The text is for the model as much as for people."""


@dataclass(frozen=True)
class OutputFormat:
    schema: dict[str, Any]
    """Plain JSON, from which `of` makes an equivalent format on another host."""
    _validate: Callable[[str], Any]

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

        def validate(text: str) -> Any:
            self._validate(text)
            return from_json(text)

        return replace(self, _validate=validate)

    def request(self) -> Block:
        """What rides behind the prompt."""
        text = (
            "\nWhen you have finished, your last message must be one JSON value that fits this "
            f"JSON Schema, and nothing else:\n{json.dumps(self.schema, ensure_ascii=False)}"
        )
        return {"type": "text", "text": valid_text(text)}

    def read(self, answer: str) -> Any:
        """The value in a message, which may be in a code fence. Of several, the last counts."""
        if not (text := answer.strip("\ufeff \t\r\n")):
            raise Mismatch("There was no answer.")
        errors = []
        for candidate in (text, *reversed(_FENCE.findall(text))):
            try:
                from_json(candidate, allow_inf_nan=False)
            except ValueError as error:
                errors.append(error)
            else:
                return self._validate(candidate)
        raise Mismatch(f"It is not JSON: {errors[min(1, len(errors) - 1)]}.")


def _from_type(spec: Any) -> tuple[dict[str, Any], Callable[[str], Any]]:
    try:
        adapter = spec if isinstance(spec, TypeAdapter) else TypeAdapter(spec)
        schema = adapter.json_schema()
    except (PydanticUserError, TypeError, NameError) as error:
        raise BridgeError(
            "invalid_argument",
            "output must be a type that pydantic can read from JSON, or a JSON Schema as a dict. "
            f"{str(error).splitlines()[0]}",
        ) from None

    def validate(text: str) -> Any:
        try:
            return adapter.validate_json(text)
        except ValidationError as error:
            raise _mismatch((each["loc"], each["msg"]) for each in error.errors()) from None

    return schema, validate


def _from_schema(given: Mapping[str, Any]) -> tuple[dict[str, Any], Callable[[str], Any]]:
    # Imported here, as they take longer to load than all the rest.
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        schema = json.loads(json.dumps(dict(given), allow_nan=False))
        dialect = validator_for(schema, default=Draft202012Validator)
        dialect.check_schema(schema)
        root = Resource.from_contents(schema, default_specification=DRAFT202012)
        _resolve_references(root, Registry().resolver_with_root(root))
    except SchemaError as error:
        problem = f"At {_path(error.absolute_path)}: {error.message[:_PROBLEM_CHARS]}."
    except Unresolvable as error:
        problem = f"Its $ref {quote(error.ref)} is not in it. Put what it refers to under $defs."
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        problem = f"{error}."
    else:
        validator = dialect(schema, registry=Registry())  # the default one would fetch URLs

        def validate(text: str) -> Any:
            if errors := list(islice(validator.iter_errors(value := from_json(text)), 100)):
                raise _mismatch((error.absolute_path, error.message) for error in errors)
            return value

        return schema, validate
    raise BridgeError("invalid_argument", f"output is not a valid JSON Schema. {problem}")


def _resolve_references(resource: Any, resolver: Any) -> None:
    """Now, since the validator would meet a bad one only after the turn has been paid for."""
    if isinstance(resource.contents, dict) and "$ref" in resource.contents:
        resolver.lookup(resource.contents["$ref"])
    for part in resource.subresources():
        _resolve_references(part, resolver.in_subresource(part))


def _mismatch(problems: Iterable[tuple[Iterable[str | int], str]]) -> Mismatch:
    shown = islice(problems, _SHOWN_PROBLEMS)
    return Mismatch(" ".join(f"At {_path(where)}: {_shortened(what)}." for where, what in shown))


def _shortened(text: str) -> str:
    """A message may quote a whole value, and then ends with what is wrong with it."""
    half = _PROBLEM_CHARS // 2
    return text if len(text) <= _PROBLEM_CHARS else f"{text[:half]}…{text[-half:]}"


def _path(parts: Iterable[str | int]) -> str:
    return "$" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
