"""Each target takes any bytes, asserts what must hold, and says whether it accepted them."""

import json
from operator import attrgetter
from types import SimpleNamespace
from unittest.mock import patch

import anyio

from acp_bridge import Bridge, BridgeError
from acp_bridge._acp.failures import classify
from acp_bridge._acp.fast_lane import FastLane
from acp_bridge._acp.settings import Settings
from acp_bridge._acp.updates import Tools, translate
from acp_bridge._acp.wire import Decoder
from acp_bridge._model.snapshot import read_record
from acp_bridge._model.values import dig
from acp_bridge._rpc.server import open_server
from acp_bridge._transport.framing import Framer, depth
from tests.fuzz import seeds


def _lines(pieces):
    framer = Framer(1000)
    return [line for piece in pieces for line in framer.feed(piece)] + framer.finish()


def _text(event):
    return getattr(event, "text", None)


def wire(data):
    """Any split gives the same lines, and any line gives valid events or a typed error."""
    lines, step = _lines([data]), 1 + sum(data[:4]) % 64
    assert lines == _lines(data[at : at + step] for at in range(0, len(data), step))
    decoder, tools, settings = Decoder(200, lambda noise: None), Tools(), Settings()
    try:
        messages = [message for line in lines if line for message in decoder.decode(line)]
    except BridgeError as error:
        assert error.kind == "limit_exceeded"
        return False
    lane, slow_tools = FastLane("s", Tools(), on_usage=lambda usage: None), Tools()
    for line in filter(None, lines):
        events = []
        left = list(lane.take([line], SimpleNamespace(on_event=events.append)))
        assert len(left) + len(events) <= 1  # A piece of a command's output may make no event.
        for fast in events:  # the fast lane and the slow one agree
            slow = translate(decoder.decode(line)[0]["params"]["update"], slow_tools, settings)
            said = attrgetter("id", "tool_kind", "status") if fast.kind == "tool_call" else _text
            assert said(fast) == said(slow) or slow.kind == "attachment"
    for message in messages:
        settings.absorb(message.get("result"))
        str(classify("agent", message.get("error"), "")).encode()
        event = translate(dig(message, "params", "update"), tools, settings)
        if event and depth(message) < 50:  # pydantic dumps only so deep
            event.model_dump_json()
    settings.offered.model_dump_json()
    return bool(messages)


def record(data):
    """A record is refused with a typed error, or survives being saved and read again."""
    try:
        snapshot = read_record(data, "The record")
    except BridgeError as error:
        assert error.kind in ("record_damaged", "unsupported")
        str(error).encode()
        return False
    assert read_record(snapshot.model_dump_json(), "The copy") == snapshot
    return True


def serve(data):
    """Any input gets JSON-RPC answers, none of them an internal error, and the server ends."""
    # The input can name any command, so nothing may be launched.
    refusal = BridgeError("provider_not_installed", "Nothing is launched while fuzzing.")
    with patch("acp_bridge._session.runtime.plan_launch", side_effect=refusal):
        output = anyio.run(_serve, data)
    replies = []
    for line in output.splitlines():
        sent = json.loads(line, parse_constant=_not_json)
        replies += sent if isinstance(sent, list) else [sent]
    for reply in replies:
        assert reply["jsonrpc"] == "2.0"
        assert len(reply.keys() & {"result", "error", "method"}) == 1
        assert dig(reply, "error", "data", "kind") != "internal_error", reply
    return any("result" in reply for reply in replies)


async def _serve(data):
    written = bytearray()

    async def write(output):
        written.extend(output)

    with anyio.fail_after(20):
        async with Bridge(persist=False) as bridge, open_server(bridge, write) as server:
            for line in _lines([data]):
                server.receive(line)
    return bytes(written)


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


TARGETS = {
    "wire": (wire, seeds.WIRE),
    "record": (record, seeds.RECORDS),
    "serve": (serve, seeds.REQUESTS),
}
