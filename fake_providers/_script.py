"""The script format: its grammar as tables, a checker, and the file that holds a script."""

import json
import os
from typing import Any, NamedTuple, NoReturn

from ._wire import Json


class ScriptError(Exception):
    """A script that cannot be played. The message says where and why."""


class Names(NamedTuple):
    """An object whose keys the script's author chooses."""

    values: Any


class Either(NamedTuple):
    shapes: list[Any]


# A shape is a type, a tuple of allowed values, a one-item list (a list of that shape), a dict (an
# object with those keys; a final "!" makes one required), a Names, an Either, or STEP.
STEP = object()
NULL = type(None)
COUNT = range(2**63)
TEXTS = Either([str, [str]])
BULK = {"repeat": COUNT, "count": COUNT, "split": COUNT}
TOOL = {"id": str, "kind": str, "input": dict}
OPTIONS = Names(Either([NULL, bool, [str], {"choices!": [str], "category": str, "default": str}]))
CHOICE = {"optionId!": str, "kind!": str, "name": str}

# Each step is named by its first key here.
STEPS: dict[str, Json] = {
    next(iter(shape)): shape
    for shape in list[Json](
        [
            {"say": TEXTS, **BULK},
            {"think": TEXTS, **BULK},
            {"warn": str},
            {"plan": [str]},
            {"update": Either([dict, [dict]]), "count": COUNT, "split": COUNT},
            {"set": Names(Either([str, bool])), "quietly": bool},
            {"tool": str, **TOOL, "output": str, "grow": COUNT, "updates": [dict], "open": bool},
            {"permission": str, **TOOL, "options": [CHOICE], "write": str, "content": str},
            {"shell": str},
            {"mcp": str, "server": str, "input": dict},
            {"elicit": str, "schema": dict},
            {"request": str, "params": dict, "detach": bool},
            {"post": str, "body": dict, "headers": Names(str), "optional": bool},
            {"delay": Either([COUNT, float])},
            {"wait": str},
            {"touch": str},
            {"do": ("apply", "skip", "replay", "forget", "stall", "hang", "close_stdout")},
            {"steered": COUNT},
            {"reply": dict},
            {"result": object},
            {"error": {"code!": int, "message!": str, "data": object}},
            {"crash": int, "stderr": str},
            {"stderr": str, "repeat": COUNT},
            {"raw": str, "encoding": ("utf-8", "latin-1"), "repeat": COUNT, "split": COUNT},
            {"nest": COUNT},
            {"spawn": ("detached", "holding_pipes", "orphaned", "without_env")},
        ]
    )
}
METHODS = (
    *("start", "initialize", "authenticate", "session/new", "session/load", "session/resume"),
    *("session/fork", "session/close", "session/set_config_option", "session/set_model"),
    *("session/set_mode", "session/set_title", "session/prompt", "session/cancel"),
    *("session/delete", "session/list", "_session/steering"),
)
FEATURES = ("image", "embeddedContext", "http", "additionalDirectories")
RULE = {
    "on": METHODS,
    "match": str,
    "skip": COUNT,
    "times": COUNT,
    "run": str,
    "report": str,
    "api_error": (400, 401, 404, 429, 500, 529, "quota"),
    "input": ("ignore", "close"),
    "steps": [STEP],
}
SCRIPT = {
    "rules": [RULE],
    "offer": ("configOptions", "models", "both", "neither"),
    "grouped": bool,
    "options": OPTIONS,
    "models": Names(OPTIONS),
    "without": [("load", "resume", "fork", "close", "delete", "list", "steering", *FEATURES)],
    "protocol_version": int,
    "auth_required": bool,
    "request_ids": ("numbers", "strings", "client"),
    "ignore": [("eof", "sigterm")],
}
TYPE_NAMES: dict[object, str] = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    dict: "an object",
    list: "a list",
    NULL: "null",
}


def check(value: Any, shape: Any = SCRIPT, where: str = "script") -> None:
    shapes = shape.shapes if isinstance(shape, Either) else [shape]
    fitting = [s for s in shapes if _json_type(s) in (object, type(value))]
    if not fitting:
        wanted = " or ".join(TYPE_NAMES[_json_type(s)] for s in shapes)
        raise ScriptError(f"{where} must be {wanted}, not {json.dumps(value)[:60]}")
    shape = fitting[0]
    if shape is STEP:
        name = next((name for name in STEPS if name in value), None)
        if name is None:
            _refuse(f"{where} has no step", next(iter(value), ""), list(STEPS))
        check(value, STEPS[name], where)
    elif isinstance(shape, Names):
        for key, item in value.items():
            check(item, shape.values, f"{where}.{key}")
    elif isinstance(shape, dict):
        _check_keys(value, shape, where)
    elif isinstance(shape, list):
        if not value and shape == [str]:
            raise ScriptError(f"{where} must not be empty")
        for index, item in enumerate(value):
            check(item, shape[0], f"{where}[{index}]")
    elif isinstance(shape, tuple) and value not in shape:
        _refuse(f"{where} cannot be", value, [str(allowed) for allowed in shape])
    elif shape in (COUNT, float) and not value >= 0:
        raise ScriptError(f"{where} must be 0 or more, not {value}")


def _json_type(shape: Any) -> type:
    if shape is STEP or isinstance(shape, Names):
        return dict
    if isinstance(shape, tuple):
        return object
    return shape if isinstance(shape, type) else int if shape is COUNT else type(shape)


def _check_keys(value: Json, shape: Json, where: str) -> None:
    known = {key.rstrip("!"): item for key, item in shape.items()}
    for key, item in value.items():
        if key not in known:
            _refuse(f"{where} has no key", key, list(known))
        check(item, known[key], f"{where}.{key}")
    for key in shape:
        if key.endswith("!") and key[:-1] not in value:
            raise ScriptError(f'{where} needs "{key[:-1]}"')


def _refuse(problem: str, given: object, allowed: list[str]) -> NoReturn:
    from difflib import get_close_matches  # Only a bad script pays for this import.

    hint = "".join(f' Did you mean "{n}"?' for n in get_close_matches(str(given), allowed, n=1))
    raise ScriptError(f"{problem} {json.dumps(given)}.{hint} Choose from: {', '.join(allowed)}")


class ScriptFile:
    """A script that is read again whenever its file changes."""

    def __init__(self, path: str, required: bool) -> None:
        self._path = path
        self._required = required
        self._script: Json = {}
        self.edition = ""  # Names this writing of the file, alike in every process.

    def current(self) -> Json:
        try:
            stat = os.stat(self._path)
            edition = f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_size}"
            if edition != self.edition:
                with open(self._path, "rb") as file:
                    script = json.loads(file.read())  # From bytes, it allows a BOM.
                check(script)
                self._script, self.edition = script, edition
        except (OSError, ValueError, RecursionError, ScriptError) as error:
            if isinstance(error, FileNotFoundError) and not self._required:
                return {}
            raise ScriptError(f"cannot play {self._path}: {error}") from None
        return self._script
