"""Everything public has a docstring and a place in the reference, and every example runs."""

import ast
import inspect
import re
import textwrap
from importlib import import_module
from itertools import pairwise

import pytest

from tests.support import ROOT
from tests.surface import MODULES, own_classes

EXPORTED = {
    f"{module.__name__}.{name}": value
    for module in map(import_module, MODULES)
    for name in module.__all__
    if callable(value := getattr(module, name))
}
# Callers are given these and never make one, or give one the arguments of its async twin.
WITHOUT_OWN_ARGUMENTS = {
    "acp_bridge.Session",
    "acp_bridge.Turn",
    "acp_bridge.asgi.App",
    "acp_bridge.sync.Bridge",
    "acp_bridge.sync.Session",
    "acp_bridge.sync.Turn",
}


def class_body(cls):
    return ast.parse(inspect.getsource(cls)).body[0].body


def members(cls):
    """Its public methods and properties, by name."""
    for base in own_classes(cls):
        for name, member in list(vars(base).items()):  # pydantic adds some when first used
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if inspect.isfunction(function) and not name.startswith("_"):
                yield name, function


def fields(cls):
    """Its public fields with their docstrings, which only the source has."""
    for base in own_classes(cls):
        for node, following in pairwise([*class_body(base), None]):
            if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
                text = following.value.value if isinstance(following, ast.Expr) else ""
                yield node.target.id, inspect.cleandoc(text)


def public():
    """Each public name with its docstring, and the function whose parameters that describes."""
    for name, value in EXPORTED.items():
        docstring = inspect.cleandoc(value.__doc__ or "")
        if not inspect.isclass(value):
            yield name, docstring, value
            continue
        has_init = any(getattr(node, "name", "") == "__init__" for node in class_body(value))
        yield name, docstring, value if has_init and name not in WITHOUT_OWN_ARGUMENTS else None
        for member, function in members(value):
            yield f"{name}.{member}", inspect.cleandoc(function.__doc__ or ""), function
        described = {}
        for field, text in fields(value):  # An event's `kind` is described once, in its base.
            described[field] = described.get(field) or text
        for field, text in described.items():
            yield f"{name}.{field}", text, None


def section(docstring, title):
    found = re.search(rf"^{title}:\n((?:(?: .*)?\n)*)", docstring + "\n", re.M)
    return textwrap.dedent(found[1]) if found else ""


def examples():
    """By their code, since a blocking method has the docstring of its async twin."""
    names = {}
    for name, docstring, _ in PUBLIC:
        for code in re.findall(r"^ *```python\n(.*?)^ *```", docstring, re.M | re.S):
            names.setdefault(textwrap.dedent(code), name)
    return [pytest.param(code, id=name) for code, name in names.items()]


PUBLIC = list(public())


def test_every_public_class_method_property_and_field_has_a_docstring():
    assert [name for name, docstring, _ in PUBLIC if not docstring] == []


def test_args_has_every_parameter_in_order_and_no_other():
    wanted, described = {}, {}
    for name, docstring, function in PUBLIC:
        if function:
            parameters = inspect.signature(function).parameters
            wanted[name] = [each for each in parameters if each not in ("self", "cls")]
            described[name] = re.findall(r"^\**(\w+): ", section(docstring, "Args"), re.M)
    assert described == wanted


def test_every_example_section_has_a_program():
    sections = {name: section(docstring, "Example") for name, docstring, _ in PUBLIC}
    assert [name for name, text in sections.items() if text and "```python" not in text] == []


def test_the_reference_has_everything_that_is_exported():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/python*.md"))
    assert EXPORTED.keys() - set(re.findall(r"^::: (\S+)", pages, re.M)) == set()


@pytest.mark.parametrize("code", examples())
def test_example(code, cwd, monkeypatch):
    monkeypatch.chdir(cwd)
    exec(compile(code, "example", "exec"), {"__name__": "__main__"})
