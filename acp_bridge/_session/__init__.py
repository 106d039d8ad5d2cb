"""The rules of a session.

`session.py` and `turn.py` are the public classes. Each of their calls becomes a request to
`scheduler.py`, which owns all ordering. `manager.py` owns which sessions are open, and makes, opens
and deletes them. An open session (`state.py`) has parts, each the only writer of its state:
`record.py` the saved record and its lease, `runtime.py` the current process, `feed.py` the events,
`running.py` the turn that is running and `totals.py` the usage. `configure.py`, `fork.py`,
`steer.py`, `ask.py` and `prompt.py` with `preparation.py` are one operation each, with no state.

`log/` has submitted turns, and `hosts/` what other hosts need.
"""
