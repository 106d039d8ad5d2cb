"""Takes each call to its session, in this host or in the one that has the session's lease.

Every face makes a `Call` (`call.py`) and gives it to `dispatch`. `methods.py` has that, and the
table that says how each method is treated. The methods' work is in `operations.py` for those of a
session, and in `lifecycle.py` for those that make, open, close and delete one. `sessions.py` owns
the open sessions, and `other_hosts.py` the calls that go through the store.
"""
