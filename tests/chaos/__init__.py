"""Three hosts share sessions while they are killed and frozen, and their database crashes.

`__main__.py` deals the faults, `host.py` is one host, and `witness.py` judges what happened.
Three sessions are used from Python. A fourth is used over HTTP, where clients give the policy.
"""
