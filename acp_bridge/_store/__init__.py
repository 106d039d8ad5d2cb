"""Where sessions are kept.

`sql.py` has the one store, `schema.py` its tables, and `rows.py` the values that it deals in.
What differs between databases is a `Dialect`: `sqlite.py` is the default, and `postgres.py`, which
is imported only when used, is for machines that share sessions. `leases.py` renews leases.
"""

import os
from pathlib import Path

from acp_bridge._model.errors import BridgeError
from acp_bridge._store.sql import SqlStore
from acp_bridge._store.sqlite import Sqlite


def open_store(
    state_dir: str | os.PathLike[str] | None,
    persist: bool,
    url: str | None = None,
    lease_seconds: float = 30,
) -> SqlStore:
    """The store that a bridge's settings name. Nothing is opened until its first call."""
    if not persist or url is None:
        return SqlStore(Sqlite(state_directory(state_dir) if persist else None))
    url = url.strip()
    if not url.startswith(("postgresql://", "postgres://")):
        message = "The store must be a postgresql:// URL. For SQLite, give a state directory."
        raise BridgeError("invalid_argument", message)
    try:
        from acp_bridge._store.postgres import Postgres
    except ImportError:
        message = (
            "A PostgreSQL store needs the postgres extra. "
            "In a clone of acp-bridge, run: pip install '.[postgres]'"
        )
        raise BridgeError("unsupported", message) from None
    return SqlStore(Postgres(url, lease_seconds))


def state_directory(given: str | os.PathLike[str] | None) -> Path:
    given = given or os.environ.get("ACP_BRIDGE_STATE_DIR")
    if not given:
        from platformdirs import user_state_path

        return user_state_path("acp-bridge")
    try:
        return Path(os.path.expanduser(given)).absolute()
    except FileNotFoundError:
        message = "The current directory is gone. Give the state directory as a full path."
        raise BridgeError("invalid_argument", message) from None
