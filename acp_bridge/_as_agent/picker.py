"""A session's choices as ACP's `configOptions`. No I/O."""

from collections.abc import Iterable, Sequence
from typing import Any

from acp_bridge._as_agent.listing import NO_MODEL, Listing
from acp_bridge._model.types import CATEGORIES, Choice, Offered, Option, OptionValue


def model_picker(
    listings: Iterable[tuple[str, Listing]], provider: str, model: str | None
) -> dict[str, Any]:
    """The list is flat, since some clients find no models in groups."""
    choices = [
        Choice(
            value=f"{name}:{each.value}", name=f"{name}: {each.name}", description=each.description
        )
        for name, listing in listings
        for each in listing.models
    ]
    fields = {"id": "model", "name": "Model", "category": "model"}
    return fields | _select(choices, f"{provider}:{model or NO_MODEL}")


def other_pickers(
    options: Sequence[Option], chosen: dict[str, OptionValue], *, takes_booleans: bool
) -> list[dict[str, Any]]:
    """Effort and mode have the same ids on every provider, so that a client can remember them."""
    offered = Offered(options=tuple(options))
    values = {option.id: option.current for option in options}
    values |= {_native_id(offered, config_id): value for config_id, value in chosen.items()}
    common_ids = {_native_id(offered, config_id): config_id for config_id in ("effort", "mode")}
    pickers = []
    for option in options:
        config_id, value = common_ids.get(option.id, option.id), values[option.id]
        fields: dict[str, Any] = {
            "id": config_id,
            "name": option.name,
            "description": option.description,
            "category": CATEGORIES[config_id][0] if option.id in common_ids else None,
        }
        if option.type == "boolean":
            fields |= _boolean(str(value).lower() == "true", takes_booleans)
        elif option.choices:
            fields |= _select(option.choices, "default" if value is None else str(value))
        else:
            continue
        pickers.append(fields)
    return pickers


def _native_id(offered: Offered, config_id: str) -> str:
    option = offered.option(config_id)
    return option.id if option else config_id


def _boolean(value: bool, takes_booleans: bool) -> dict[str, Any]:
    if takes_booleans:
        return {"type": "boolean", "currentValue": value}
    choices = [Choice(value="false", name="Off"), Choice(value="true", name="On")]
    return _select(choices, str(value).lower())


def _select(choices: Sequence[Choice], current: str) -> dict[str, Any]:
    """A client shows only what is listed, so a value that runs unlisted is added."""
    listed = [choice.model_dump(exclude={"group"}, exclude_none=True) for choice in choices]
    if all(choice.value != current for choice in choices):
        listed.append({"value": current, "name": current})
    return {"type": "select", "currentValue": current, "options": listed}
