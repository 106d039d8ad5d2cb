"""The rules of a session.

Each call becomes a request to `scheduler.py`, which owns all ordering. An open session (`state.py`)
has parts, each the only writer of its state: `record.py` the row and its lease, `runtime.py` the
current process, `conversation_copy.py` the stored copy of the provider's files, `feed.py` the
events and `running.py` the turn that is running. `log/` has the log and the submitted turns,
and `follow.py` is one reader of them.

`configure.py`, `fork.py`, `export.py`, `steer.py` and `turn.py` with `preparation.py` are one
operation each, and have no state.
"""
