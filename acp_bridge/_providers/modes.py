"""Telling the choices under which an agent acts without asking. No I/O."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Offered, OptionValue
from acp_bridge._providers.bases import profile_of


def unasking(
    options: Mapping[str, OptionValue | None], provider: Provider, offered: Offered | None
) -> dict[str, OptionValue]:
    """Those of the options that are not known to keep the agent from writing unasked.

    Until there is an offer, only `mode` is known to be a mode.
    """
    profile = profile_of(provider)
    found = {}
    for config_id, value in options.items():
        if value is None:
            continue
        if is_mode(config_id, offered):
            only_reads = any(fnmatchcase(str(value), glob) for glob in profile.reading_modes)
            if value not in profile.asking_modes and not only_reads:
                found[config_id] = value
        elif str(profile.asking_options.get(config_id, value)).lower() != str(value).lower():
            found[config_id] = value
    return found


def is_mode(config_id: str, offered: Offered | None) -> bool:
    option = offered.option(config_id) if offered else None
    return config_id == "mode" or bool(option and option.category == "mode")
