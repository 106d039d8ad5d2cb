"""Having the operating system hold a permission policy. All of it blocks: call it in a thread.

`scope.py` says which directories a session works in. `paths.py` makes the one list of what its
agent may read and write, with the help of `programs.py` and `settings.py`, and `guards.py` checks
that the user's hooks can run within it. `bubblewrap.py` and `landlock.py` are the two back ends,
which turn that list into a command. `confine.py` chooses one, and owns what a confined process
needs for as long as it lives.
"""
