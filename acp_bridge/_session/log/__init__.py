"""Turns that outlive their caller, and the log that they write.

`submit.py` queues one, and `submitted.py` owns it until its outcome is saved. `log.py` owns the
entries, in the form that `lines.py` gives them, and `questions.py` the open questions. `follow.py`
is one reader, and `watcher.py` waits on behalf of all readers for what another host writes.
"""
