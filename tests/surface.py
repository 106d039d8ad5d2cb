"""Lists the public names, parameters, flags and JSON-RPC methods, one a line.

Only those that the manual shows are a promise. At a release, this writes them:
python -m tests.surface > tests/released.txt
"""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
from importlib import import_module
from typing import get_args

import click
from pydantic import BaseModel

from tests.support import ROOT

PACKAGES = ("acp_bridge", "fake_providers")
MODULES = [
    "acp_bridge",
    "acp_bridge.asgi",
    "acp_bridge.entries",
    "acp_bridge.events",
    "acp_bridge.sync",
    "acp_bridge.testing",
    "fake_providers",
    "fake_providers.stubs",
]
NEVER_MADE_BY_USERS = ("App", "Session", "Turn")
# The words of a line that are no name of the API's, or that a page need not spell out.
IMPLIED_WORDS = {"at", "error", "rpc", "self", "sends", "takes", *".".join(MODULES).split(".")}


def parameters(name, function):
    """A `requires` line must not be added; any other must not go."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        yield f"{name} takes {parameter.name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at {position}"
        if parameter.default is parameter.empty:
            yield f"{name} requires {parameter.name}"


def own_classes(cls):
    """The class and its bases, without those of pydantic and the standard library."""
    return [base for base in cls.__mro__ if base.__module__.startswith(PACKAGES)]


def members(name, cls):
    for member in {member for base in own_classes(cls) for member in vars(base)}:
        if not member.startswith(("_", "model_")):
            yield f"{name}.{member}"
            if inspect.isfunction(value := getattr(cls, member)):
                yield from parameters(f"{name}.{member}", value)
    if issubclass(cls, BaseModel):
        yield from (f"{name}.{field}" for field in cls.model_fields)
        yield from (f"{name} requires {n}" for n, f in cls.model_fields.items() if f.is_required())
    elif dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls))
        yield from parameters(name, cls)
    elif cls.__name__ not in NEVER_MADE_BY_USERS and "__init__" in vars(cls):
        yield from parameters(name, cls.__init__)


def python():
    for module in map(import_module, MODULES):
        for member in module.__all__:
            yield (name := f"{module.__name__}.{member}")
            if inspect.isclass(value := getattr(module, member)):
                yield from members(name, value)
            elif inspect.isfunction(value):
                yield from parameters(name, value)
    yield from (
        f"error {kind}" for kind in get_args(import_module("acp_bridge._model.errors").ErrorKind)
    )


def flags(name, command):
    yield name
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from (f"{name} {flag}" for flag in parameter.opts + parameter.secondary_opts)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for each in command.list_commands(context):
            yield from flags(f"{name} {each}", command.get_command(context, each))


def json_rpc():
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "rpc.discover"})
    command = [sys.executable, "-m", "acp_bridge", "serve"]
    served = subprocess.run(command, input=request, capture_output=True, text=True, check=True)
    document = json.loads(served.stdout)["result"]
    for method in document["methods"]:
        yield (name := f"rpc {method['name']}")
        for parameter in method["params"]:
            yield f"{name} takes {parameter['name']}"
            if parameter.get("required"):
                yield f"{name} requires {parameter['name']}"
    yield from (f"rpc sends {name}" for name in document["x-client-methods"])


def surface():
    return {*python(), *flags("acp-bridge", import_module("acp_bridge._cli").cli), *json_rpc()}


def shown_in_manual(lines):
    """The lines whose names all appear in the code of one page, inline or in a block."""
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    shown = [names_in(page.read_text()) for page in pages]

    def is_shown(line):
        subject = line.partition(" requires ")[0]  # What a shown name requires is always listed.
        names = set(re.findall(r"-*[A-Za-z_][\w-]*", subject)) - IMPLIED_WORDS
        return any(names <= on_page for on_page in shown)

    return set(filter(is_shown, lines))


def names_in(page):
    code = " ".join(re.findall(r"(?s:```.*?```)|`[^`]+`|^ {4}.*", page, re.MULTILINE))
    return {*re.findall(r"\w+", code), *re.findall(r"[\w-]+", code)}


if __name__ == "__main__":
    # The Python reference is built from the docstrings, and so shows every public name.
    print(*sorted({*python(), *shown_in_manual(surface())}), sep="\n")
