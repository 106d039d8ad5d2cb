from contextlib import AsyncExitStack

import pytest

from acp_bridge._store import open_store
from tests.store.support import KINDS


@pytest.fixture
def db_path(tmp_path):
    return tmp_path / "state" / "sessions.db"


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def url(request, kind):
    if kind in ("postgres", "pgbouncer"):
        return request.getfixturevalue(f"{kind}_url")
    return None


@pytest.fixture
async def connect(kind, url, db_path):
    """Makes one more host's view of the same store."""
    async with AsyncExitStack() as stack:

        def connect(url=url, lease_seconds=30):
            store = open_store(db_path.parent, kind != "memory", url, lease_seconds)
            stack.push_async_callback(store.close)
            return store

        yield connect


@pytest.fixture
def store(connect):
    return connect()


def pytest_collection_modifyitems(items):
    """PgBouncer cannot tell the event loops apart, so one is enough for it."""

    def is_repeat(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return (given.get("kind"), given.get("anyio_backend")) == ("pgbouncer", "trio")

    items[:] = [item for item in items if not is_repeat(item)]
