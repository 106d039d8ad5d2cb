"""A PostgreSQL URL, and keeping its password out of messages."""

import os
import re
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from acp_bridge._model.errors import BridgeError
from acp_bridge._util.secrets import Secrets

_DEFAULTS = {
    "fallback_application_name": "acp-bridge",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
}


class Address:
    """libpq's settings. Those that start with `listen_` are for the connection that listens."""

    def __init__(self, url: str) -> None:
        base, _, query = url.partition("?")
        pairs = [pair.partition("=") for pair in query.split("&") if pair]
        direct = [(k.removeprefix("listen_"), v) for k, _, v in pairs if k.startswith("listen_")]
        usual = [(k, v) for k, _, v in pairs if not k.startswith("listen_")]
        self.settings = _parse(base, usual)
        self.listen_settings = _parse(base, usual + direct)
        self._secrets = Secrets(
            [value for key, value in self.settings.items() if "password" in key]
        )

    def __str__(self) -> str:
        host, port, name = (self.settings.get(key) for key in ("host", "port", "dbname"))
        place = f" at {host}{f':{port}' if port else ''}" if host else ""
        return self.mask(f"The PostgreSQL database{f' {name}' if name else ''}{place}")

    def mask(self, text: str) -> str:
        return self._secrets.mask(text)


def _parse(base: str, pairs: list[tuple[str, str]]) -> dict[str, Any]:
    query = "&".join(f"{key}={value}" for key, value in pairs)
    settings = None
    # With a bare @, / or ? in it, part of a password would be taken for a host, and shown.
    if re.fullmatch(r"\w+://([^@/?]*@)?[^@\0]*", f"{base}?{query}"):
        with suppress(psycopg.Error, UnicodeError):
            settings = conninfo_to_dict(f"{base}?{query}" if query else base)
    if settings is None or not re.fullmatch(r"[\d,]*", str(settings.get("port", ""))):
        raise BridgeError(
            "invalid_argument",
            "The store's URL is not valid. Write it as postgresql://USER:PASSWORD@HOST:PORT/NAME"
            "?SETTING=VALUE, with libpq's settings. Percent-encode any of @:/?&% inside a part.",
        )
    settings.setdefault("connect_timeout", os.environ.get("PGCONNECT_TIMEOUT") or "3")
    return {**_DEFAULTS, **settings, "client_encoding": "UTF8"}
