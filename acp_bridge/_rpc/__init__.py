"""The JSON-RPC face of a `Bridge`. It only translates: the order and the rules are the core's.

`methods.py` is the method table, derived from the Python API. `server.py` turns a line into a call
and its reply, and `stdio.py` gives it standard input and output. `connection.py` owns what belongs
to one client: the sessions that it has used, its `outbox.py` and its open `questions.py`.
`shared.py` is the same for one of many clients over HTTP, whose requests must pass `guard.py`.
"""
