"""What each turn changed in a session's folder, and putting it back. All of it blocks.

`keeper.py` is the way in. `scan.py` lists the folder, `folder.py` reads and writes it without
following a link, `shelf.py` keeps the versions, and `plan.py` decides what a restore does. Git is
only asked which files are ignored, and to word a diff.
"""
