from contextlib import AsyncExitStack

import pytest

from acp_bridge._store.sqlite import SqliteStore


@pytest.fixture
def db_path(tmp_path):
    return tmp_path / "state" / "sessions.db"


@pytest.fixture(params=["memory", "sqlite"])
def kind(request):
    return request.param


@pytest.fixture
async def connect(kind, db_path):
    """Makes one more host's view of the same store."""
    async with AsyncExitStack() as stack:

        def connect():
            store = SqliteStore(None if kind == "memory" else db_path.parent)
            stack.push_async_callback(store.close)
            return store

        yield connect


@pytest.fixture
def store(connect):
    return connect()
