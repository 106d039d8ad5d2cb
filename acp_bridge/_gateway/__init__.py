"""A proxy on loopback between one provider's process and its model's API.

It is slow to import, so it is imported only when used; `prices.py` and `names.py` are quick, and
serve turns without a gateway too. It knows nothing of sessions.

- `gateway.py` starts one, and gives the launch that leads the process to it.
- `server.py` owns the connections in, `upstream.py` those out, and `proxy.py` joins them.
- `apis.py` reads requests and replies, and `reply.py` feeds it a body as it streams past.
- `call.py` is one request to a model, and `prices.py` estimates its cost.
- `names.py` tells another model from another spelling.
- `monitor.py` decides on each request, by the rule (`rule.py`), and owns the current ledger.
- `ledger.py` owns one turn's requests: what they used, and whether its budget is spent.
"""
