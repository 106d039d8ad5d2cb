"""The base class of every public value.

It stands apart from `values.py`, which raises `BridgeError`, since that error carries values too.
"""

from pydantic import BaseModel, ConfigDict


class Value(BaseModel):
    # Building validators on first use keeps the import quick.
    model_config = ConfigDict(frozen=True, defer_build=True)
