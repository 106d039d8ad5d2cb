"""Fake ACP agents, run as `python -m fake_providers PROFILE`, and `Fake`, a test's view of one."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._handle import Fake

__all__ = ["Fake"]


def __getattr__(name: str) -> object:
    # Every start of an agent imports this package, and no agent needs the handle.
    if name == "Fake":
        from ._handle import Fake

        return Fake
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
