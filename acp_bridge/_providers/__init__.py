"""What the bridge knows of each agent, and how a provider becomes a launch.

A `Profile` (`profile.py`) has an agent's data, and its code in parts: `parts.py`, `dialect.py`,
`observer.py`, `files.py` and `routing.py` have their base classes. Each built-in is a module or a
package of its name with a `PROFILE`, and `bases.py` finds a provider's. `launch.py` plans a start,
with `environment.py`, `install.py` and `confinement.py`.
"""
