"""All that a bridge has for running agents."""

from dataclasses import dataclass, field
from pathlib import Path

from acp_bridge._runner.resources import Resources
from acp_bridge._runner.spares import Spares


@dataclass(frozen=True)
class Host(Resources):
    """The resources that all processes share, and the spare processes that were made of them."""

    checkpoints: Path
    """The directory in which they are kept."""
    spares: dict[str, Spares] = field(default_factory=dict)
    """By the name of their provider."""
