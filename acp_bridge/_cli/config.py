"""The config file. It may hold keys, so an error names the table and key and never the value."""

import os
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from acp_bridge._model.errors import BridgeError, quote, suggest
from acp_bridge._model.provider import McpServer, Provider, Sandbox
from acp_bridge._model.traits import Traits
from acp_bridge._model.types import Limits, Timeouts
from acp_bridge._model.values import Input

M = TypeVar("M", bound=Input)


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    providers: Sequence[Provider] = ()
    limits: Limits | None = None


def _named(given: Path | None) -> Path | str | None:
    return given or os.environ.get("ACP_BRIDGE_CONFIG")


def locate(given: Path | None) -> Path:
    """Never in the current directory unasked: a config file runs commands."""
    if named := _named(given):
        return Path(os.path.expanduser(named))
    from platformdirs import user_config_path

    return user_config_path("acp-bridge") / "config.toml"


def load(given: Path | None) -> Config:
    """A file that was named must exist. The default one need not."""
    path = locate(given)
    if not _named(given) and not (path.is_absolute() and os.path.lexists(path)):
        return Config()
    try:
        document = _table(tomllib.loads(path.read_text("utf-8-sig")), "", ("providers", "limits"))
        providers = _table(document.get("providers", {}), "providers")
        return Config(
            path,
            [_provider(name, fields) for name, fields in providers.items()],
            _build(Limits, document.get("limits", {}), "limits"),
        )
    except OSError as error:
        problem = f"cannot read this config file: {error.strerror}."
    except UnicodeError:
        problem = "this config file is not UTF-8. Save it as UTF-8."
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        problem = f"this config file is not valid TOML: {error}."
    except ValueError as error:
        problem = str(error)
    raise BridgeError("invalid_argument", f"{path}: {problem}")


def _provider(name: str, value: object) -> Provider:
    where = f"providers.{name}"
    keys = [key for key in Provider.model_fields if key not in ("name", "around_process")]
    fields = _table(value, where, keys) | {"name": name}
    fields["timeouts"] = _build(Timeouts, fields.get("timeouts", {}), f"{where}.timeouts")
    if "traits" in fields:
        fields["traits"] = _build(Traits, fields["traits"], f"{where}.traits")
    if isinstance(fields.get("sandbox"), dict):
        fields["sandbox"] = _build(Sandbox, fields["sandbox"], f"{where}.sandbox")
    servers, servers_at = fields.get("mcp_servers", []), f"{where}.mcp_servers"
    if not isinstance(servers, list):
        raise ValueError(f"[{servers_at}] must be a list. Head each server [[{servers_at}]].")
    fields["mcp_servers"] = [_build(McpServer, server, servers_at) for server in servers]
    return _build(Provider, fields, where)


def _build(model: type[M], value: object, where: str) -> M:
    fields = _table(value, where, model.model_fields)
    try:
        return model(**fields)
    except BridgeError as error:
        problem = error.message.removeprefix(model.__name__).lstrip(".: ")
        problem = problem.replace(f"no base {quote(fields.get('base'))}", "no such base")
        raise ValueError(f"[{where}] {problem}") from None


def _table(value: object, where: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a table, such as [providers.NAME] or [limits].")
    for key in value:
        if keys is not None and key not in keys:
            place = f"[{where}]" if where else "the top level"
            raise ValueError(f"{place} has no key {quote(key)}. {suggest(key, keys, 'It takes')}")
    return value
