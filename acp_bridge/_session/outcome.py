"""What a turn comes to: which model ran, how we know, and what it used."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from acp_bridge._providers.quirks import Observer
from acp_bridge._session.connection import Connection
from acp_bridge._session.output import Output
from acp_bridge._types import ModelEvidence, ModelUse, Usage
from acp_bridge._usage import summed

_no_usage = cache(Usage)


def model_that_ran(
    connection: Connection, observer: Observer, chosen: str | None
) -> tuple[str | None, ModelEvidence | None, bool]:
    """The model, the evidence for it, and whether it is another than the one chosen."""

    def differs(model: str) -> bool:
        return chosen is not None and not connection.planner.quirks.same_model(chosen, model)

    if observer.models:  # of several, the one that was not asked for is the news
        model = next(filter(differs, observer.models), observer.models[-1])
        return model, "observed", differs(model)
    if observer.command in ("local", "clear"):  # no model ran
        return None, None, False
    option = connection.offered.option("model")
    if option and isinstance(option.current, str):
        unconfirmed = option.id in connection.process.client.settings.unconfirmed
        return option.current, "accepted" if unconfirmed else "reported", differs(option.current)
    return chosen, "accepted" if chosen else None, False


def take_usage(connection: Connection, output: Output, uses: Sequence[ModelUse]) -> Usage:
    """This turn's share. Providers state cost as a running total, which this moves on."""
    fields: dict[str, Any] = summed(use.usage for use in uses)
    if context := output.context_usage:
        fields |= {"context_used": context.used, "context_size": context.size}
    client = connection.process.client
    if client.cost:
        (total, currency), client.cost = client.cost, None
        if connection.cost is not None and total >= connection.cost:
            fields |= {"cost": round(total - connection.cost, 10), "currency": currency}
        connection.cost = total
    return Usage(**fields) if fields else _no_usage()
