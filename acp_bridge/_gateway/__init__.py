"""A proxy on loopback between one provider's process and its model's API.

It needs the `http` extra, so it is imported only when used, and it knows nothing of sessions.

- `gateway.py` starts one, and gives the launch that leads the process to it.
- `server.py` owns the connections in, `upstream.py` those out, and `proxy.py` joins them.
- `apis.py` reads requests and replies, and `reply.py` feeds it a body as it streams past.
- `call.py` is one request to a model.
- `monitor.py` decides on each request, and owns the rule (`rule.py`) and the current ledger.
- `ledger.py` owns one turn's requests: what they used, and whether its budget is spent.
"""
