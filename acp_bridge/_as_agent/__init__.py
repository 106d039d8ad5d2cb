"""The bridge as an ACP agent. It only translates: the order and the rules are the core's.

`server.py` turns a line into a call and its reply. `agent.py` has the protocol's methods, with
their parameters in `params.py`, and `chat.py` is one session as the client sees it. `catalogue.py`
keeps each provider's `listing.py`, so that models are known without a process; `choices.py` applies
a choice among them, and `picker.py` shows it. `updates.py` and `tool_calls.py` turn events into
updates. `client.py` is the way to the other end.
"""
