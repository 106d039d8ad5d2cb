"""What the public values are made of: frozen models, frozen mappings and valid text."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    FailFast,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    ValidationError,
)
from pydantic_core import CoreSchema, core_schema

from acp_bridge._model.base import Value as Value
from acp_bridge._model.errors import BridgeError, quote, suggest

T = TypeVar("T")

MOST_JSON_VALUES = 4_000_000
"""In one document from outside. Parsed, a value such as `{}` takes twenty times its bytes."""

_LONGEST_ID = 1024
_MOST_FIELDS = 200  # This is more than any model has.
# A string, the start of an array or an object, or a bare word. None of them can backtrack.
_JSON_VALUE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[{]|[^\s"\[\]{},:]++')


class FrozenDict(dict[str, T]):
    """A dict that cannot change, and still pickles, compares and dumps as one."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("This mapping is read-only. Copy it with dict() first.")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


# Without `FailFast` pydantic reports on every bad item, at about a kilobyte each.
Frozen = Annotated[Mapping[str, T], FailFast(), AfterValidator(FrozenDict)]


def _check_sequence(value: object) -> object:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise ValueError("give a list")
    return value


def _items_schema(source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    """Pydantic cannot apply `FailFast` to a `Sequence`, and a `tuple` would take a set too."""
    item = handler.generate_schema(get_args(source)[0])
    items = core_schema.tuple_schema([item], variadic_item_index=0, fail_fast=True)
    return core_schema.no_info_before_validator_function(_check_sequence, items)


Items = Annotated[Sequence[T], GetPydanticSchema(_items_schema)]
"""Any sequence, kept as a tuple. Checking stops at its first bad item."""


class Input(Value):
    """A value that callers write. A mistake is `invalid_argument`, and never shows the value."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    if not TYPE_CHECKING:  # type checkers derive the signature from the fields

        def __init__(self, /, **fields):
            try:
                super().__init__(**first_fields(fields))
            except ValidationError as error:
                raise BridgeError("invalid_argument", explain(error, type(self))) from None


def first_fields(fields: Mapping[str, T]) -> dict[str, T]:
    """All that a model which forbids unknown fields needs to see.

    If any are left out, those that remain include an unknown one, so the model still refuses them.
    Pydantic would report on each, and has no `FailFast` for this.
    """
    return dict(islice(fields.items(), _MOST_FIELDS))


def has_more_values(document: str | bytes, limit: int) -> bool:
    """Whether JSON has more than `limit` values and keys, found out without building them."""
    if len(document) <= limit:
        return False
    data = document.encode(errors="replace") if isinstance(document, str) else document
    # Each value but the first follows one of these marks, which are much quicker to count.
    if sum(data.count(mark) for mark in b",:[{") < limit:
        return False
    return any(islice(_JSON_VALUE.finditer(data), limit, None))


def explain(error: ValidationError, model: type[BaseModel]) -> str:
    """Word a validation failure. A mistyped key goes first, as it causes the others."""
    name, problems = model.model_config.get("title") or model.__name__, error.errors()
    for problem in problems:
        if problem["type"] == "extra_forbidden":
            key = problem["loc"][-1]
            known = suggest(key, model.model_fields, "Its fields are")
            return f"{name} has no field {quote(key)}. {known}"
    where = "".join(f".{part}" for part in problems[0]["loc"])
    return f"{name}{where}: {problems[0]['msg'].removeprefix('Value error, ')}."


def check_id(value: object, what: str) -> str:
    if not isinstance(value, str):
        problem = f"must be a string, not {type(value).__name__}"
    elif not value.strip():
        problem = "cannot be empty or blank"
    elif len(value) > _LONGEST_ID or not value.isprintable():
        problem = f"must be printable text of at most {_LONGEST_ID} characters"
    else:
        return value
    raise BridgeError("invalid_argument", f"{what} {problem}.")


def valid_text(text: str) -> str:
    """Join surrogate pairs and replace lone halves, which no encoder accepts."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def dig(value: Any, *path: str) -> Any:
    """Follow keys through JSON of unknown shape; None where the path ends early."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def objects(value: Any) -> list[dict[str, Any]]:
    """The objects in what should be a JSON array of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def size_of(value: Any) -> int:
    """Roughly how many bytes JSON data takes. Not recursive, as it may be nested deeply."""
    size, pending = 0, [value]
    while pending:
        item = pending.pop()
        size += 8 + (len(item) if isinstance(item, str) else 0)
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, BaseModel):
            pending += [vars(item), item.model_extra]
    return size
