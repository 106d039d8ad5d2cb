"""Finding the secrets that we hand to a provider, and masking them in what comes back."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

MASK = "[masked]"
_SHORTEST = 6  # masking anything shorter would garble ordinary words
_SECRET_NAME = re.compile(
    r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTHORIZATION|COOKIE|HEADERS", re.IGNORECASE
)
_KEY_SHAPE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\w[\w+=.:/-]{19,}")
_URL_PASSWORD = re.compile(r"://(?:[^/@:\s]*:)?([^/@\s]+)@")


def secrets_in(values: Mapping[str, str | None]) -> Iterator[str]:
    """The secrets among variables or headers, known by their name or by their shape."""
    for name, value in values.items():
        if not value:
            continue
        yield from _URL_PASSWORD.findall(value)
        if _SECRET_NAME.search(name):
            yield value
            yield from (line.rpartition(" ")[2] for line in value.splitlines())  # "Bearer …"
        elif _KEY_SHAPE.fullmatch(value) and "://" not in value and "MODEL" not in name:
            yield value


def secret_arguments(command: Sequence[str]) -> Iterator[str]:
    """The values of flags such as `--api-key`."""
    for argument, following in zip(command, [*command[1:], ""], strict=True):
        flag, equals, value = argument.partition("=")
        if _SECRET_NAME.search(flag) and (equals or flag.startswith("-")):
            yield value if equals else following


class Secrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        plain = {value for value in values if len(value) >= _SHORTEST}
        escaped = {json.dumps(value)[1:-1] for value in plain}
        self._values = sorted(plain | escaped, key=len, reverse=True)
        self.longest = len(self._values[0]) if self._values else 0

    def mask(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, MASK)
        return text

    def mask_json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.mask(value)
        if isinstance(value, dict):
            return dict(
                zip(map(self.mask, value), map(self.mask_json, value.values()), strict=True)
            )
        return list(map(self.mask_json, value)) if isinstance(value, list) else value
