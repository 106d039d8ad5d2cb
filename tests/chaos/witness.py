"""Judges a run from three sources: the hosts' journal, the agents' records and the database.

Triggers note every write with the lease that stood at that moment, so nothing here relies on the
store's own checks. All three are on one machine's clock.
"""

import itertools
import json
import math
from collections import Counter
from typing import NamedTuple

from tests.postgres import execute

EXPECTED = {"ok", "session_busy", "store_failed", None}  # None: its host ended during the call

TRIGGERS = """
CREATE TABLE witness (
    number serial, session text, what text, time float8, writer text, holder text,
    leased boolean, released boolean, model text
);
CREATE FUNCTION witness() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO witness SELECT nextval('witness_number_seq'), convert_from(name, 'UTF8'),
        TG_ARGV[0], extract(epoch FROM clock_timestamp()), current_setting('application_name'),
        substring(holder FROM '\\d+$'), expires > clock_timestamp(), expires = '-infinity',
        record::json ->> 'model'
    FROM acp_bridge_sessions WHERE id = to_jsonb(NEW) ->> TG_ARGV[1];
    RETURN NEW;
END $$;
CREATE TRIGGER a AFTER INSERT OR UPDATE OF record ON acp_bridge_sessions
    FOR EACH ROW EXECUTE FUNCTION witness('record', 'id');
CREATE TRIGGER b AFTER UPDATE OF fence ON acp_bridge_sessions
    FOR EACH ROW EXECUTE FUNCTION witness('lease', 'id');
CREATE TRIGGER c AFTER INSERT ON acp_bridge_messages
    FOR EACH ROW EXECUTE FUNCTION witness('message', 'session_id');
"""


class Write(NamedTuple):
    number: int
    session: str
    what: str
    time: float
    writer: str
    holder: str | None
    leased: bool
    released: bool
    model: str


def calls_in(directory):
    """Each call's two lines as one entry."""
    calls = {}
    for line in (directory / "journal").read_bytes().split(b"\n")[:-1]:
        entry = json.loads(line)
        if call := calls.get(entry["id"]):
            call.update(ended=entry.pop("time"), **entry)
        else:
            calls[entry["id"]] = {"ended": math.inf, "outcome": None, **entry}
    return list(calls.values())


def writes_in(url):
    return [Write(*row) for row in execute(url, "SELECT * FROM witness ORDER BY number")]


def turns_of(fake):
    """Oldest first, each with its prompt's own text."""
    return [{**turn, "text": turn["prompt"][-1]["text"]} for turn in fake.entries("turn")]


def problems(calls, writes, turns, transcript):
    """For one session. `transcript` is its prompts."""
    for call in calls:
        if call["outcome"] not in EXPECTED:
            yield f"an unexpected error: {call}"
    yield from _fences(writes)
    yield from _changes([call for call in calls if call["method"] == "set_model"], writes)
    yield from _turns([c for c in calls if c["method"] == "prompt"], writes, turns, transcript)


def _fences(writes):
    for write in writes:
        is_holder = write.writer == write.holder and not write.released
        if not is_holder and (write.what != "record" or write.leased):
            yield f"a write under an old fence: {write}"


def _changes(calls, writes):
    for before, write in itertools.pairwise(writes):
        if write.model != before.model and not any(
            (str(call["pid"]), call["arguments"]) == (write.writer, [write.model])
            and call["time"] <= write.time <= call["ended"]
            for call in calls
        ):
            yield f"a change was undone, or nobody asked for it: {write}"
    for call in calls:
        during = [write for write in writes if call["time"] <= write.time <= call["ended"]]
        around = [write for write in writes if write.time < call["time"]][-1:] + during
        if call["outcome"] == "ok" and call["arguments"][0] not in {w.model for w in around}:
            yield f"an acknowledged change was lost: {call}"


def _turns(calls, writes, turns, transcript):
    sent, senders = [turn["text"] for turn in turns], {call["id"]: call["pid"] for call in calls}
    for where, texts in [("sent", sent), ("saved", transcript)]:
        yield from (f"{where} {n} times: {text}" for text, n in Counter(texts).items() if n > 1)
    if [text for text in sent if text in transcript] != transcript:
        yield f"the transcript is not in the order of the turns: {transcript}"
    for call in calls:
        if call["outcome"] == "ok" and call["id"] not in transcript:
            yield f"a finished turn was lost: {call}"
    for turn in turns:
        state = [write for write in writes if write.time < turn["time"]][-1]
        if turn["model"] != state.model:
            yield f"{turn['text']} ran on {turn['model']}, after {state}"
        if str(senders[turn["text"]]) != state.holder:
            yield f"{turn['text']} ran without the lease, after {state}"
