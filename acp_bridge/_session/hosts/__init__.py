"""What lets several hosts share a session. They talk only through the store.

`leases.py` owns the renewal of this host's leases. `mailbox.py` takes a call to the host that has
the lease, and `handlers.py` carries it out there. `served.py` is what replicas of the HTTP server
must agree on. `carrier.py` owns the stored copy of the provider's files, and `export.py` and
`archive.py` pack a whole session up.
"""
