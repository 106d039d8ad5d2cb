"""Open sessions, and taking each call to the host that has its session."""
