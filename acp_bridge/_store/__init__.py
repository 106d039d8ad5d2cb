"""Where sessions are kept.

`record.py` is a session's durable record, and `protocol.py` is what a session needs of a store.
`sqlite.py` is the default store, on the file that `sqlite_file.py` opens and migrates. `rows.py`,
`streams.py` and `errors.py` hold what every store does alike. A store owns its connections and
this host's leases, and knows nothing of processes or of the order of calls.
"""

import os
from pathlib import Path

from acp_bridge._errors import BridgeError
from acp_bridge._store.protocol import Store
from acp_bridge._store.sqlite import SqliteStore


def open_store(state_dir: str | os.PathLike[str] | None, persist: bool) -> Store:
    """The store that a bridge's settings name. Nothing is opened until its first call."""
    return SqliteStore(state_directory(state_dir) if persist else None)


def state_directory(given: str | os.PathLike[str] | None) -> Path:
    if not (given := given or os.environ.get("ACP_BRIDGE_STATE_DIR")):
        from platformdirs import user_state_path

        return user_state_path("acp-bridge")
    try:
        return Path(os.path.expanduser(given)).absolute()
    except FileNotFoundError:
        message = "The current directory is gone. Give the state directory as a full path."
        raise BridgeError("invalid_argument", message) from None
