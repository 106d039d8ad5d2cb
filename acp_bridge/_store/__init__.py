"""Where sessions are kept.

`record.py` is a session's durable record, and `protocol.py` is what a session needs of a store.
`sqlite.py` is the default store, on the file that `sqlite_file.py` opens and migrates.
`postgres.py` is the one that machines share; it and its `postgres_*.py` are imported only when
used. `rows.py`, `streams.py` and `errors.py` hold what every store does alike. A store owns its
connections, and knows nothing of processes or of the order of calls.
"""

import os
from pathlib import Path

from acp_bridge._model.errors import BridgeError
from acp_bridge._store.protocol import Store
from acp_bridge._store.sqlite import SqliteStore


def open_store(
    state_dir: str | os.PathLike[str] | None,
    persist: bool,
    url: str | None = None,
    lease_seconds: float = 30,
) -> Store:
    """The store that a bridge's settings name. Nothing is opened until its first call."""
    if not persist or url is None:
        return SqliteStore(state_directory(state_dir) if persist else None)
    if not (url := url.strip()).startswith(("postgresql://", "postgres://")):
        message = "The store must be a postgresql:// URL. For SQLite, give a state directory."
        raise BridgeError("invalid_argument", message)
    try:
        from acp_bridge._store.postgres import PostgresStore
    except ImportError:
        message = "A PostgreSQL store needs psycopg. Install it: pip install 'acp-bridge[postgres]'"
        raise BridgeError("unsupported", message) from None
    return PostgresStore(url, lease_seconds)


def state_directory(given: str | os.PathLike[str] | None) -> Path:
    if not (given := given or os.environ.get("ACP_BRIDGE_STATE_DIR")):
        from platformdirs import user_state_path

        return user_state_path("acp-bridge")
    try:
        return Path(os.path.expanduser(given)).absolute()
    except FileNotFoundError:
        message = "The current directory is gone. Give the state directory as a full path."
        raise BridgeError("invalid_argument", message) from None
