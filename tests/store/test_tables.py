"""Logs, submitted turns and calls between hosts, and the states that their tables refuse."""

import anyio
import pytest

from acp_bridge._store.rows import LogPage, LogWrite, Turn
from tests.store.support import both_databases, create, execute, page, shared
from tests.support import both_backends

pytestmark = both_backends


@pytest.fixture
async def lease(store):
    await create(store)
    return (await store.acquire("a"))[0]


async def numbers_after(store, after):
    return [each.last for each in await store.read_log("a", after)]


async def test_a_log_is_read_from_the_page_that_has_the_next_entry(store, lease):
    pages = [LogPage(0, 2, b"1\n2"), LogPage(2, 5, b"3\n4\n5")]
    for each, size in zip(pages, (3, 8), strict=True):
        for _ in range(2):  # A write that is repeated changes nothing.
            assert await store.write_logs([LogWrite(lease, each, size, 99, ())]) == {lease: True}
    found = [await store.read_log("a", after) for after in (0, 1, 2, 4, 5)]
    assert found == [pages, pages, pages[1:], pages[1:], []]
    progress = await store.progress("a")
    assert (progress.log_length, progress.log_size) == (5, 8)


@pytest.mark.parametrize(("size", "at_once"), [(400_000, 3), (1_100_000, 1)])
async def test_a_log_is_read_about_a_megabyte_at_a_time(store, lease, size, at_once):
    for number in range(1, at_once + 3):
        await store.write_logs([page(lease, number, b"x" * size)])
    for after in (0, 1, 2):
        assert await numbers_after(store, after) == list(range(after + 1, after + at_once + 1))


@pytest.mark.parametrize(("keep", "left"), [(25, [3, 4, 5]), (20, [4, 5]), (1, [5])])
async def test_trimming_keeps_the_newest_bytes_and_the_numbers(store, lease, keep, left):
    for number in range(1, 6):
        await store.write_logs([page(lease, number, b"x" * 10, keep=keep)])
    assert await numbers_after(store, 0) == left
    assert (await store.progress("a")).log_length == 5


async def test_one_write_carries_many_logs_and_a_lost_lease_stops_no_other(store, lease):
    await create(store, "b")
    lost, _ = await store.acquire("b")
    await store.release(lost)
    assert await store.write_logs([page(lost, 1), page(lease, 1)]) == {lost: False, lease: True}
    assert (await numbers_after(store, 0), await store.read_log("b", 0)) == ([1], [])


async def test_a_turn_goes_from_accepted_to_sent_to_one_outcome(store, lease):
    for turn_id in ("waiting", "t"):
        await store.accept_turn(lease, turn_id, "digest")
    await store.write_logs([page(lease, 1, turns=[Turn("t", "sent", log_after=0)])])
    waiting = Turn("waiting", "accepted", "digest")
    assert await store.unfinished_turns("a") == [Turn("t", "sent", "digest", 0), waiting]
    for number, outcome in [(2, b"first"), (3, b"second")]:
        await store.write_logs([page(lease, number, turns=[Turn("t", "ended", outcome=outcome)])])
    assert await store.turn("a", "t") == Turn("t", "ended", "digest", 0, b"first")
    assert (await store.unfinished_turns("a"), await store.turn("a", "\0")) == ([waiting], None)


async def test_a_replaced_session_has_no_turns_and_its_log_skips_a_number(store, lease):
    await store.accept_turn(lease, "t", None)
    await store.write_logs([page(lease, 1)])
    await create(store, replace=True)
    assert (await store.turn("a", "t"), await store.read_log("a", 0)) == (None, [])
    progress = await store.progress("a")
    assert (progress.log_start, progress.log_length) == (2, 2)


@shared
async def test_calls_are_claimed_once_and_in_order_unless_withdrawn(store, lease, connect):
    other = connect()
    assert await store.add_call("a", "own", b"") is None
    for call_id in ("z", "withdrawn", "b"):
        assert await other.add_call("a", call_id, call_id.encode()) == await other.holder("a")
    assert await other.withdraw_call("a", "withdrawn")
    assert await store.claim_calls(lease) == [("z", b"z"), ("b", b"b")]
    assert (await store.claim_calls(lease), await other.withdraw_call("a", "z")) == ([], False)
    await store.answer_call("a", "z", b"reply")
    found = [await other.call(call_id) for call_id in ("z", "b", "withdrawn")]
    assert found == [("answered", b"reply"), ("claimed", b""), (None, b"")]
    await other.delete_call("z")
    assert (await other.progress("a")).calls == {"b": "claimed"}


@shared
async def test_a_call_to_an_earlier_holder_is_not_the_next_ones(store, lease, connect):
    other = connect()
    await other.add_call("a", "c", b"")
    await store.release(lease)
    assert await other.add_call("a", "to nobody", b"") is None
    assert await store.claim_calls((await store.acquire("a"))[0]) == []


@shared
async def test_a_watch_ends_when_another_host_meets_it_or_deletes_the_session(
    store, lease, connect
):
    other = connect()
    with anyio.fail_after(20):
        async with anyio.create_task_group() as group:
            group.start_soon(other.run)
            grown = group.start_soon(other.watch, "a", lambda now: now.log_length == 1)
            await store.write_logs([page(lease, 1)])
            await grown
            deleted = group.start_soon(other.watch, "a", lambda now: False)
            await store.delete("a")
            await deleted
            group.cancel_scope.cancel()
    assert await other.find("a") is None


@both_databases
async def test_the_tables_refuse_a_state_that_cannot_be(store, lease, connect, url, db_path):
    await store.accept_turn(lease, "t", None)
    await store.write_logs([page(lease, 1)])
    await connect().add_call("a", "c", b"request")
    for table, change in [
        ("turns", "status = 'running'"),
        ("turns", "status = 'sent'"),
        ("turns", "status = 'ended'"),
        ("turns", "outcome = 'early'"),
        ("calls", "status = 'lost', request = NULL"),
        ("calls", "request = NULL"),
        ("calls", "status = 'claimed'"),
        ("calls", "status = 'answered', request = NULL"),
        ("calls", "reply = 'early'"),
        ("log", "after_seq = last_seq"),
        ("sessions", "permissions = 'root'"),
    ]:
        with pytest.raises(Exception, match=r"(?i)check constraint"):
            execute(url or db_path, f"UPDATE acp_bridge_{table} SET {change}")
    await store.delete("a")
    for table in ("turns", "calls", "log"):
        assert execute(url or db_path, f"SELECT 1 FROM acp_bridge_{table}") == []
