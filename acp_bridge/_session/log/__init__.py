"""Turns that outlive their caller, and the log that they write.

`submitted.py` owns such a turn until its outcome is saved. `log.py` owns the entries, in the form
that `lines.py` gives them, and `questions.py` the open questions.
"""
