"""A plain function as a tool: its name, its description, its arguments, and calling it."""

import inspect
import re
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, NoReturn

import anyio
from anyio.to_thread import run_sync
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._tools.schema import give_arrays_items
from acp_bridge._util.http import require_http
from acp_bridge._util.jobs import maybe_await

Tools = Sequence[Callable[..., Any]]

# Models take names of 64 characters, and an agent puts the server's in front.
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,46}")


class BadArguments(Exception):
    """The model's mistake, worded so that it can correct it."""


@dataclass(frozen=True)
class Tool:
    """Two are equal if an agent could not tell them apart."""

    name: str
    description: str
    schema: dict[str, Any]
    function: Callable[..., Any] = field(compare=False)
    arguments: type[BaseModel] = field(compare=False)

    async def call(self, given: Mapping[str, Any]) -> object:
        """A plain function runs in a thread, and is left to finish by itself if cancelled."""
        try:
            checked = self.arguments.model_validate(given)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}." for e in error.errors())
            raise BadArguments(" ".join(problems)) from None
        fields = self.arguments.model_fields
        call = partial(self.function, **{str(fields[key].alias): value for key, value in checked})
        try:
            if inspect.iscoroutinefunction(self.function):
                return await maybe_await(call())
            # Its own limiter, as slow tools must not use up the threads that the bridge needs.
            limiter = anyio.CapacityLimiter(1)
            return await maybe_await(await run_sync(call, abandon_on_cancel=True, limiter=limiter))
        except SystemExit as error:  # as argparse raises it; on the loop it would end every session
            raise RuntimeError(f"It exited with {error.code!r}.") from None


def check_tools(functions: Tools | None) -> tuple[Tool, ...] | None:
    if functions is None:
        return None
    if not isinstance(functions, Sequence) or not all(map(callable, functions)):
        raise BridgeError("invalid_argument", "tools must be a list of functions.")
    if functions:
        require_http("tools=", ("anycorn", "mcp"))
    tools: dict[str, Tool] = {}
    for tool in map(_described, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            _refuse(tool.name, "is given twice. Give each function a name of its own")
    return tuple(tools.values())


def _described(function: Callable[..., Any]) -> Tool:
    partials, inner = _unwrapped(function)
    labels = ChainMap(*map(vars, partials))  # a partial may be given a name and a docstring
    name = labels.get("__name__") or getattr(inner, "__name__", type(inner).__name__)
    if not _NAME.fullmatch(name):
        _refuse(name, "needs a name of at most 47 ASCII letters, digits, _ or -. Use `def`")
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        _refuse(name, "is a generator. Return its result whole")
    try:
        # What `partial` has fixed is the caller's choice, and not the model's to change.
        fixed = {keyword for each in partials for keyword in each.keywords}
        # `update_wrapper` leads `signature` past a partial, to the arguments that it has fixed.
        leading = [value for each in reversed(partials) for value in each.args]
        bare = partial(partials[-1].func, *leading) if partials else function
        parameters = inspect.signature(bare, eval_str=True).parameters.values()
        # The fields are numbered, since a parameter may have a name that pydantic keeps for itself.
        fields: dict[str, Any] = {
            f"argument_{number}": _field(name, parameter)
            for number, parameter in enumerate(parameters)
            if parameter.name not in fixed
        }
        arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        schema = arguments.model_json_schema()
        give_arrays_items(schema)
    except (PydanticUserError, NameError, TypeError, ValueError) as error:
        cause = str(error).splitlines()[0].partition(". ")[0]
        _refuse(name, f"needs parameters that pydantic can read from JSON. {cause}")
    description = inspect.cleandoc(labels.get("__doc__") or inspect.getdoc(inner) or "")
    return Tool(name, description, schema, function, arguments)


def _unwrapped(function: Callable[..., Any]) -> tuple[list[partial[Any]], Callable[..., Any]]:
    """The partials among its wrappers, outermost first, and the function within them all."""
    partials: list[partial[Any]] = []
    while True:
        function = inspect.unwrap(function, stop=lambda each: isinstance(each, partial))
        if not isinstance(function, partial):
            return partials, function
        partials.append(function)
        function = function.func


def _field(tool: str, parameter: inspect.Parameter) -> tuple[Any, Any]:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        _refuse(tool, f"cannot be given {quote(parameter.name)} by name. Name each parameter")
    if parameter.annotation is parameter.empty:
        _refuse(tool, f"has no type for {quote(parameter.name)}. Annotate it")
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[parameter.annotation, Field(alias=parameter.name)], default


def _refuse(name: str, problem: str) -> NoReturn:
    raise BridgeError("invalid_argument", f"The tool {quote(name)} {problem}.") from None
