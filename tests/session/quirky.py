"""Gives the scriptable fake a quirk, so that a test shows what the core makes of it."""

from acp_bridge._providers.fakes import PROFILES

FakeObserver = PROFILES["fake"].output


def play(monkeypatch, **fields):
    """The profile of the built-in `fake` has these fields until the test ends."""
    monkeypatch.setitem(PROFILES, "fake", PROFILES["fake"].model_copy(update=fields))


def sent(turn):
    return [block["text"] for block in turn.prompt]


def told(result):
    return [notice.text for notice in result.notices]
