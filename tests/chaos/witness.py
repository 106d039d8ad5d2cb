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

TRIGGERS = """
CREATE TABLE witness (
    number serial, session text, what text, time float8, writer text, holder text,
    leased boolean, released boolean, model text, stream text
);
CREATE FUNCTION witness() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO witness SELECT nextval('witness_number_seq'), convert_from(name, 'UTF8'),
        TG_ARGV[0], extract(epoch FROM clock_timestamp()), current_setting('application_name'),
        substring(holder FROM '\\d+$'), expires > clock_timestamp(), expires = '-infinity',
        record::json ->> 'model', to_jsonb(NEW) ->> 'stream'
    FROM acp_bridge_sessions WHERE id = to_jsonb(NEW) ->> TG_ARGV[1];
    RETURN NEW;
END $$;
CREATE TRIGGER a AFTER INSERT OR UPDATE OF record ON acp_bridge_sessions
    FOR EACH ROW EXECUTE FUNCTION witness('record', 'id');
CREATE TRIGGER b AFTER UPDATE OF fence ON acp_bridge_sessions
    FOR EACH ROW EXECUTE FUNCTION witness('lease', 'id');
CREATE TRIGGER c AFTER INSERT ON acp_bridge_messages
    FOR EACH ROW EXECUTE FUNCTION witness('message', 'session_id');
CREATE TRIGGER d AFTER INSERT ON acp_bridge_chunks FOR EACH ROW
    WHEN (NEW.stream NOT LIKE 'call%') EXECUTE FUNCTION witness('chunk', 'session_id');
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
    stream: str | None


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


class Turn(NamedTuple):
    time: float
    text: str
    model: str
    hosts: list[str]
    """The process ids of the hosts that have used its agent's home."""
    context: str
    """All that its agent was told."""


def turns_in(homes):
    """Oldest first. `homes` maps each `Fake` to its hosts."""
    return sorted(
        Turn(entry["time"], turn.prompt[-1]["text"], turn.model, hosts, str([turn.history, turn]))
        for fake, hosts in homes.items()
        for entry, turn in zip(fake.entries("turn"), fake.turns, strict=True)
    )


def problems(calls, writes, turns, transcript):
    """For one session. `transcript` is its prompts."""
    yield from _fences(writes)
    yield from _changes([call for call in calls if call["method"] == "set_model"], writes)
    asked = [call for call in calls if call["method"] in ("prompt", "submit")]
    yield from _turns(asked, writes, turns, transcript)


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
        models = {write.model for write in _in_force(writes, call["time"], call["ended"])}
        if call["outcome"] == "ok" and call["arguments"][0] not in models:
            yield f"an acknowledged change was lost: {call}"


def _turns(calls, writes, turns, transcript):
    sent = [turn.text for turn in turns]
    for where, texts in [("sent", sent), ("saved", transcript)]:
        yield from (f"{where} {n} times: {text}" for text, n in Counter(texts).items() if n > 1)
    if [text for text in sent if text in transcript] != transcript:
        yield f"the transcript is not in the order of the turns: {transcript}"
    for call in calls:
        if call["outcome"] == "ok" and call["arguments"][0] not in transcript:
            yield f"a finished turn was lost: {call}"
    for turn in turns:
        first = next(call for call in calls if call["arguments"] == [turn.text])
        # Its host may take a change while a turn that another submitted is on its way.
        began = first["time"] if first["method"] == "submit" else turn.time
        in_force = _in_force(writes, began, turn.time)
        if turn.model not in {write.model for write in in_force}:
            yield f"{turn.text} ran on {turn.model}, after {in_force}"
        if in_force[-1].holder not in turn.hosts:
            yield f"{turn.text} ran without the lease, after {in_force[-1]}"
        if turn.text in transcript:
            earlier = transcript[: transcript.index(turn.text)][-10:]
            if missing := [text for text in earlier if text not in turn.context]:
                yield f"{turn.text} ran on an agent that knew nothing of {missing}"


def _in_force(writes, began, ended):
    """The last write before `began`, and those up to `ended`."""
    earlier = [write for write in writes if write.time < began]
    return earlier[-1:] + [write for write in writes if began <= write.time <= ended]
