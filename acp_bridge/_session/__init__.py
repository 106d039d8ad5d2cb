"""The rules of a session.

`session.py` and `turn.py` are the public classes. Each of their calls becomes a request to
`scheduler.py`, which owns all ordering. `manager.py` owns which sessions are open, and makes, opens
and deletes them. An open session (`state.py`) has three parts, each the only writer of its state:
`record.py` the saved record and its lease, `runtime.py` the current process, and `feed.py` the
events. `prompt.py`, `configure.py` and `fork.py` are one operation each, and keep no state.
`carrier.py` owns the stored copy of the provider's files; `export.py` and `archive.py` pack one up.
"""
