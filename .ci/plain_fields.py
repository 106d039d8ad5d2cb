"""Shows each field in the Python reference with a plain type and a plain default.

In the source, a field's type names the checks that it goes through, and its default is wrapped in
pydantic's `Field`. A reader of the manual needs neither.
"""

import ast

import griffe

PLAIN_TYPES = {
    "str": "StrictStr _Id _Prefix _Text _Url _ValidText _Variable _Word",
    "bool": "StrictBool",
    "bytes": "_Bytes",
    "int": "_Count",
    "float": "_Seconds",
}
NAMES = {name: plain for plain, names in PLAIN_TYPES.items() for name in names.split()}
CONTAINERS = {
    "Frozen": "Mapping[str, {}]",
    "SerializeAsAny": "{}",
    "_Items": "tuple[{}, ...]",
    "_List": "Sequence[{}]",
}


def parsed(code):
    return ast.parse(code, mode="eval").body


class PlainType(ast.NodeTransformer):
    def visit_Name(self, node):
        return ast.Name(NAMES.get(node.id, node.id))

    def visit_Subscript(self, node):
        name = ast.unparse(node.value)
        if name == "Annotated":
            return self.visit(node.slice.elts[0])
        if name in CONTAINERS:
            return parsed(CONTAINERS[name].format(ast.unparse(self.visit(node.slice))))
        return self.generic_visit(node)


def plain_default(value):
    """None for a field that is required."""
    if not (isinstance(value, ast.Call) and ast.unparse(value.func) == "Field"):
        return value
    given = {keyword.arg: keyword.value for keyword in value.keywords}
    factory = given.get("default_factory")
    if not factory:
        return given.get("default")
    if isinstance(factory, ast.Lambda):
        return parsed("...")
    name = ast.unparse(factory)
    return parsed("{}" if name in ("dict", "FrozenDict") else f"{name}()")


class PlainFields(griffe.Extension):
    def on_attribute_instance(self, *, node, attr, **context):
        if isinstance(node, ast.AnnAssign) and attr.parent.is_class:
            annotation = PlainType().visit(parsed(ast.unparse(node.annotation)))
            attr.annotation = griffe.safe_get_annotation(annotation, parent=attr.parent)
            default = plain_default(node.value)
            attr.value = griffe.safe_get_expression(
                default, parent=attr.parent, parse_strings=False
            )
