"""However the bytes are cut, the same messages come out."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_bridge._acp.wire import Decoder
from acp_bridge._transport.framing import Framer
from tests.fuzz.targets import TARGETS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
cuts = st.lists(st.integers(0, 400), max_size=12)
scalars = st.none() | st.booleans() | st.integers() | st.text(max_size=8)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=5,
)
noise = st.sampled_from([b"", b"\n", b"log\n", b"\x1b[0m", b"\xff", b"\xef\xbb\xbf", b'{"a":1}\n'])


def framed(data, offsets, limit=10**6):
    framer, offsets = Framer(limit), sorted(offsets)
    pieces = [data[a:b] for a, b in zip([0, *offsets], [*offsets, None], strict=True)]
    return [line for piece in pieces for line in framer.feed(piece)] + framer.finish()


def decoded(lines):
    decoder = Decoder(512, on_noise=lambda line: None)
    return [message for line in lines for message in decoder.decode(line)]


@seeded
@given(st.lists(st.binary(max_size=40)), cuts, st.integers(1, 30))
def test_any_split_gives_the_same_lines_and_marks_the_long_ones(parts, offsets, limit):
    data = b"\n".join(parts)
    lines = data.removesuffix(b"\n").split(b"\n") if data else []
    assert framed(data, offsets, limit) == [None if len(x) > limit else x for x in lines]


@seeded
@given(
    st.lists(st.tuples(noise, values, st.sampled_from([b"\n", b"\r\n", b" x\n"])), max_size=4), cuts
)
@pytest.mark.slow
def test_any_split_and_any_noise_give_the_same_messages(parts, offsets):
    wire = b""
    for before, value, after in parts:
        message = {"jsonrpc": "2.0", "id": 1, "result": value}
        wire += before + json.dumps(message, ensure_ascii=False).encode() + after
    results = [message["result"] for message in decoded(framed(wire, offsets))]
    assert results == [value for _, value, _ in parts]


@seeded
@given(st.text(st.sampled_from("aé🙂𝄞\n")), st.lists(st.integers(0, 12)))
def test_text_cut_at_any_utf16_unit_is_joined_again(text, offsets):
    units, offsets = text.encode("utf-16-le"), sorted(2 * offset for offset in offsets)
    lines = []
    for start, end in zip([0, *offsets], [*offsets, None], strict=True):
        content = {"text": units[start:end].decode("utf-16-le", "surrogatepass")}
        params = {"sessionId": "s", "update": {"content": content}}
        lines.append(json.dumps({"jsonrpc": "2.0", "method": "m", "params": params}).encode())
    assert "".join(m["params"]["update"]["content"]["text"] for m in decoded(lines)) == text


def test_a_line_over_the_limit_is_reported_before_it_ends():
    framer = Framer(4)
    assert [framer.feed(data) for data in (b"1234", b"5", b"6\nok\n")] == [[], [None], [b"ok"]]


@pytest.mark.parametrize("name", TARGETS)
def test_each_fuzz_target_accepts_its_seeds(name):
    check, seeds = TARGETS[name]
    assert all(check(seed) for seed in seeds)
