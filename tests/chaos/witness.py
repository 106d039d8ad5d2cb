"""Judges a run from three sources: the hosts' journal, the agents' records and the database.

Triggers note every write with the lease that stood at that moment, so nothing here relies on the
store's own checks. All three are on one machine's clock.
"""

import itertools
import json
import math
import re
from collections import Counter
from typing import NamedTuple

from tests.postgres import execute

TRIGGERS = """
CREATE TABLE witness (
    number serial, session text, what text, time float8, writer text, holder text,
    leased boolean, released boolean, model text
);
CREATE FUNCTION witness() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO witness SELECT nextval('witness_number_seq'), convert_from(name, 'UTF8'),
        TG_ARGV[0], extract(epoch FROM clock_timestamp()), current_setting('application_name'),
        substring(holder FROM '\\d+$'), expires > clock_timestamp(), expires IS NULL,
        record::json ->> 'model'
    FROM acp_bridge_sessions WHERE id = coalesce(to_jsonb(NEW), to_jsonb(OLD)) ->> TG_ARGV[1];
    RETURN OLD;
END $$;
CREATE TRIGGER a AFTER INSERT OR UPDATE OF record ON acp_bridge_sessions
    FOR EACH ROW EXECUTE FUNCTION witness('record', 'id');
CREATE TRIGGER a_deletion BEFORE DELETE ON acp_bridge_sessions
    FOR EACH ROW EXECUTE FUNCTION witness('record', 'id');
CREATE CONSTRAINT TRIGGER b AFTER UPDATE OF fence ON acp_bridge_sessions
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION witness('lease', 'id');
CREATE TRIGGER c AFTER INSERT ON acp_bridge_messages
    FOR EACH ROW EXECUTE FUNCTION witness('message', 'session_id');
CREATE TRIGGER d AFTER INSERT ON acp_bridge_log
    FOR EACH ROW EXECUTE FUNCTION witness('log', 'session_id');
CREATE TRIGGER e AFTER INSERT OR UPDATE ON acp_bridge_turns
    FOR EACH ROW EXECUTE FUNCTION witness('turn', 'session_id');
CREATE TRIGGER f AFTER INSERT ON acp_bridge_files
    FOR EACH ROW EXECUTE FUNCTION witness('file', 'session_id');
"""

GRANTED_BY = {"Read": ("read", "all"), "Write": ("all",)}
"""The tool calls that the served session's turns ask for, and the policies that allow them."""
PAUSE_SECONDS = 0.1
"""How long the agent waits before it asks for each."""
_IN_DOUBT_SECONDS = 10  # for a holder to carry out a call whose caller has lost sight of it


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


class Decision(NamedTuple):
    """The bridge's answer to an agent, which it gave at some moment between these two."""

    asked: float
    answered: float
    title: str
    granted: bool


def decisions_in(homes):
    decisions = []
    for fake in homes:
        last = {}
        for entry in sorted(fake.entries("turn") + fake.entries("permission"), key=_time):
            if entry["type"] == "permission":
                asked = last[entry["pid"]] + PAUSE_SECONDS
                decisions.append(Decision(asked, entry["time"], entry["title"], entry["granted"]))
            last[entry["pid"]] = entry["time"]
    return decisions


def unanswered(calls, seconds):
    """The calls that had no answer after this long, while their hosts went on with others."""
    last_began = {call["pid"]: call["time"] for call in calls}
    return [c for c in calls if min(c["ended"], last_began[c["pid"]]) - c["time"] > seconds]


def served_problems(calls, writes, turns, decisions):
    """For the session that HTTP clients use, and its namesakes."""
    yield from _fences(writes)
    sent = Counter(turn.text for turn in turns)
    yield from (f"sent {n} times: {text}" for text, n in sent.items() if n > 1)
    for decision in decisions:
        if decision.granted and not _may_be_granted(decision, calls):
            acknowledged = [c for c in calls if c["policy"] and c["outcome"] == "ok"]
            earlier = [call for call in acknowledged if call["ended"] < decision.asked]
            yield f"a grant went against the policy: {decision}, after {earlier[-1:]}"


def _may_be_granted(decision, calls):
    """Whether a call gave a policy that allows it, and no later one was acknowledged in time.

    Of two calls that overlap, either may be the later. So one that was still in flight when the
    agent asked counts if it allows the grant, and does not count if it forbids it.
    """
    allowing = GRANTED_BY[decision.title]

    def forbids(call):
        if call["policy"]:
            return call["policy"] not in allowing
        is_closing = call["method"] == "close" and "read" not in allowing
        return is_closing or call["method"] == "delete_session"

    done = [call for call in calls if call["outcome"] == "ok" and call["ended"] < decision.asked]
    forbidden_at = max(map(_time, filter(forbids, done)), default=0)
    return any(
        call["policy"] in allowing
        and call["time"] < decision.answered
        and _latest_effect(call, calls) > forbidden_at
        for call in calls
    )


def _latest_effect(call, calls):
    """The last moment at which the call can have taken effect. 0 if it was plainly refused."""
    if call["outcome"] == "ok":
        return call["ended"]
    if call["outcome"] is None:  # Its host ended soon after its last call began.
        return max(each["time"] for each in calls if each["pid"] == call["pid"]) + _IN_DOUBT_SECONDS
    is_in_doubt = re.search("may have been saved|may or may not", call["message"])
    return call["ended"] + _IN_DOUBT_SECONDS if is_in_doubt else 0


def _time(entry):
    return entry["time"]


def problems(calls, writes, turns, transcript):
    """For one session. `transcript` is its prompts."""
    yield from _fences(writes)
    yield from _changes([call for call in calls if call["method"] == "set_model"], writes)
    asked = [call for call in calls if call["method"] in ("prompt", "submit")]
    yield from _turns(asked, writes, turns, transcript)


def _fences(writes):
    for write in writes:
        is_holder = write.writer == write.holder and not write.released
        # A restore needs no lease, and nor does a turn whose first save failed, if nobody has one.
        needs_none = write.released and write.what in ("message", "file")
        if not (is_holder or needs_none) and (write.what != "record" or write.leased):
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
