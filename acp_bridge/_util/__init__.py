"""Plumbing that knows nothing of sessions: jobs, waits, threads, JSON, secrets and spans."""
