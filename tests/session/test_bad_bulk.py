"""Input with a great many bad items is refused at the first, and not after a report on each."""

import io
import json
import tracemalloc
import zipfile
from contextlib import contextmanager

import pytest

from acp_bridge import Limits, Provider
from tests.rpc.test_serve import connected, request
from tests.support import raises

pytestmark = pytest.mark.anyio

MANY = 100_000
# Parsing an item takes up to 250 bytes, and a report on it over 700 more.
BYTES_PER_ITEM = 400


@contextmanager
def no_report_on_each():
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < MANY * BYTES_PER_ITEM


def with_contents(archive, contents):
    packed = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(archive)) as source,
        zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as copy,
    ):
        copy.writestr("snapshot.json", source.read("snapshot.json"))
        copy.writestr("contents.json", contents)
    return packed.getvalue()


def numbered_keys():
    return {f"k{number}": 0 for number in range(MANY)}


async def test_an_archive_with_a_bad_transcript(bridge, session):
    archive = with_contents(await session.export(), json.dumps({"transcript": [{}] * MANY}))
    with no_report_on_each(), raises("record_damaged", r"transcript\.0\.role"):
        await bridge.import_session(archive, replace=True)


async def test_json_with_too_many_values_is_not_parsed(bridge, session):
    text = "[" + "[]," * 4_000_000 + "0]"
    with raises("limit_exceeded", "4,000,000 JSON values"):
        await bridge.import_session(with_contents(await session.export(), text), replace=True)
    with raises("record_damaged", "4,000,000 JSON values"):
        await bridge.restore_session(text)


async def test_punctuation_inside_a_message_does_not_count_as_values(bridge, session):
    message = {"role": "user", "text": '\\"' + "," * 4_000_001}
    contents = {"transcript": [message], "transcript_is_whole": True, "conversation": None}
    archive = with_contents(await session.export(), json.dumps(contents))
    await session.close()
    copy = await bridge.import_session(archive, replace=True)
    assert (await copy.transcript())[0].text == message["text"]


@pytest.mark.parametrize("field", ["additional_dirs", "config_options", "unknown fields"])
async def test_a_snapshot(bridge, session, field):
    bad = {
        "additional_dirs": {"additional_dirs": [0] * MANY},
        "config_options": {"config_options": numbered_keys()},
        "unknown fields": numbered_keys(),
    }
    snapshot = session.snapshot().model_dump() | bad[field]
    with no_report_on_each(), raises("record_damaged", r"k0|dirs\.0"):
        await bridge.restore_session(snapshot, fork=True)


def test_a_mapping_or_unknown_fields_in_an_argument():
    keys = numbered_keys()
    with no_report_on_each(), raises("invalid_argument", r"env\.k0"):
        Provider(name="fake", env=keys)
    with no_report_on_each(), raises("invalid_argument", 'no field "k0"'):
        Limits(**keys)


async def test_an_agents_update(session, fake):
    fake.script({"steps": [{"update": {"sessionUpdate": "plan", "entries": [0] * MANY}}]})
    await session.start()
    with no_report_on_each():
        async with session.stream("Plan.") as turn:
            kinds = [event.kind async for event in turn]
    assert "unknown" in kinds


async def test_an_archive_with_a_bad_index_of_files(bridge, session):
    contents = {"conversation": {"conversation": "c", "files": numbered_keys()}}
    contents |= {"transcript": [], "transcript_is_whole": True}
    archive = with_contents(await session.export(), json.dumps(contents))
    with no_report_on_each(), raises("record_damaged", r"files\.k0"):
        await bridge.import_session(archive, replace=True)


async def test_a_transcript_as_an_argument(bridge, session):
    transcript = [{}] * MANY
    with no_report_on_each(), raises("invalid_argument", r"transcript\.0\.role"):
        await bridge.restore_session(session.snapshot(), fork=True, transcript=transcript)


def test_a_list_in_a_provider():
    with no_report_on_each(), raises("invalid_argument", r"command\.0"):
        Provider(name="mine", command=[0] * MANY)
    with no_report_on_each(), raises("invalid_argument", r"asking_modes\.0"):
        Provider(name="fake", traits={"asking_modes": [0] * MANY})


@pytest.mark.parametrize(
    ("method", "field"),
    [("restore_session", "transcript"), ("create_session", "additional_dirs")],
)
async def test_a_list_over_json_rpc(bridge, cwd, method, field):
    params = {"snapshot": "{}"} if field == "transcript" else {"provider": "fake", "cwd": str(cwd)}
    line = json.dumps(request(1, method, **params, **{field: [{}] * MANY})).encode()
    with no_report_on_each():
        async with connected(bridge) as client:
            client.server.receive(line)
    assert f"{field}.0" in client.messages[0]["error"]["message"]


async def test_a_request_with_too_many_values_is_not_parsed(bridge):
    async with connected(bridge) as client:
        client.server.receive(b'{"params":[' + b"{}," * 4_000_000 + b"0]}")
    assert "4,000,000 JSON values" in client.messages[0]["error"]["message"]
