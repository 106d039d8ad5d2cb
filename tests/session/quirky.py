"""Gives the scriptable fake a quirk, so that a test shows what the core makes of it."""

from acp_bridge._providers.bases import BASES

Plain = type(BASES["fake"])


def play(monkeypatch, quirks):
    """The built-in `fake` has these quirks, a subclass of `Plain`, until the test ends."""
    vars(instance := quirks()).update(vars(BASES["fake"]))
    monkeypatch.setitem(BASES, "fake", instance)


def sent(turn):
    return [block["text"] for block in turn.prompt]


def told(result):
    return [notice.text for notice in result.notices]
