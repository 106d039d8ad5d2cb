"""The rules of a session: what is chosen, how a process is brought to it, and turns."""
