"""A session's options, how a script changes them, and their two shapes on the wire."""

from typing import NamedTuple

from ._wire import Json


class Option(NamedTuple):
    id: str
    name: str
    category: str | None
    choices: dict[str, str] | None  # Value to display name. None makes it a boolean.
    default: str | bool

    def allows(self, value: object) -> bool:
        return isinstance(value, bool) if self.choices is None else value in list(self.choices)


def titled(*values: str) -> dict[str, str]:
    return {value: value.replace("-", " ").capitalize() for value in values}


def switch(name: str, title: str, category: str, boolean: bool, order: tuple[str, str]) -> Option:
    """An option that starts off: a boolean, or a choice of "on" and "off" in the given order."""
    if boolean:
        return Option(name, title, category, None, False)
    return Option(name, title, category, titled(*order), "off")


def changed(options: dict[str, Option], changes: Json) -> dict[str, Option]:
    """Apply a script's `options`: null removes one, anything else adds or replaces one."""
    by_id = dict(options)
    for name, change in changes.items():
        old = by_id.get(name, Option(name, name.capitalize(), None, None, False))
        if change is None:
            by_id.pop(name, None)
        elif isinstance(change, bool):
            by_id[name] = old._replace(choices=None, default=change)
        else:
            spec = change if isinstance(change, dict) else {"choices": change}
            values = spec["choices"]
            by_id[name] = old._replace(
                choices=titled(*values),
                default=spec.get("default", old.default if old.default in values else values[0]),
                category=spec.get("category", old.category),
            )
    return by_id


def config_option(option: Option, value: str | bool, grouped: bool) -> Json:
    shape: Json = {"id": option.id, "name": option.name}
    if option.category:
        shape["category"] = option.category
    if option.choices is None:
        return {**shape, "type": "boolean", "currentValue": value}
    choices: list[Json] = [{"value": v, "name": name} for v, name in option.choices.items()]
    if grouped:
        groups = {"first": choices[:1], "rest": choices[1:]}
        choices = [{"group": g, "name": g.title(), "options": c} for g, c in groups.items() if c]
    return {**shape, "type": "select", "currentValue": value, "options": choices}


def model_state(choices: dict[str, str], current: object) -> Json:
    models = [{"modelId": value, "name": name} for value, name in choices.items()]
    return {"availableModels": models, "currentModelId": current}


def mode_state(choices: dict[str, str], current: object) -> Json:
    modes = [{"id": value, "name": name} for value, name in choices.items()]
    return {"availableModes": modes, "currentModeId": current}
