"""Bringing a store of an earlier format up to this one."""

from acp_bridge._store import schema
from acp_bridge._store.dialect import Db


def migrate(db: Db, version: int, types: schema.Types) -> None:
    """Call it in a transaction. `version` is 0 for an empty database."""
    if version:
        raise NotImplementedError
    schema.create_tables(db, types)
