"""Finding the secrets that we hand to a provider, and masking them in what comes back."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

MASK = "[masked]"
_SHORTEST = 6  # masking anything shorter would garble ordinary words
TELLTALE = 4
"""This much of the beginning of a secret is reason to wait for the rest."""
MESSAGE_GAP = "\n\n"
"""What the bridge puts between two messages of a turn, even in the middle of a secret."""
_WORDS = (
    r"KEY|TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|AUTHORIZATION|COOKIE|HEADERS"
    r"|(?:AUTH|[_-]PASS|[_-]PWD|[_-]PAT)\b(?!-)"
)
_SECRET_NAME = re.compile(_WORDS, re.IGNORECASE)
# In a query, a header, a connection string or JSON. A bare colon would match within a PATH.
_NAMED_INSIDE = re.compile(
    rf"""(?:{_WORDS})[\w-]{{0,40}}(?:=|["']\s*:\s*|:\s+|:(?=Bearer))["']?"""
    r"""(?:(?:Bearer|Basic|Token)\s+)?([^\s"'&,;{}]+)""",
    re.IGNORECASE,
)
_KEY_SHAPE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\w[\w+=.:/-]{19,}")
_STARS = re.compile(rb"\*" * _SHORTEST + b"+")
_URL_PASSWORD = re.compile(r"://(?:[^/@:\s]*:)?([^/@\s]+)@")


def secrets_in(values: Mapping[str, str | None]) -> Iterator[str]:
    """The secrets among variables or headers, known by their name or by their shape."""
    for name, value in values.items():
        if not value:
            continue
        yield from _inside(value)
        if _is_secret(name, value):
            yield value
            yield from (line.rpartition(" ")[2] for line in value.splitlines())  # "Bearer …"
        elif _KEY_SHAPE.fullmatch(value) and "://" not in value and "MODEL" not in name:
            yield value


def secret_arguments(command: Sequence[str]) -> Iterator[str]:
    """The values of flags such as `--api-key`, and the secrets inside any argument."""
    for argument, following in zip(command, [*command[1:], ""], strict=True):
        flag, equals, value = argument.partition("=")
        value = value if equals else following
        if (equals or flag.startswith("-")) and _is_secret(flag, value):
            yield value
        yield from _inside(argument)


def _is_secret(name: str, value: str) -> bool:
    is_count = "TOKENS" in name.upper() and value.isdigit()
    return not is_count and bool(_SECRET_NAME.search(name))


def _inside(text: str) -> Iterator[str]:
    """The secrets that are part of a longer value."""
    for found in (*_URL_PASSWORD.findall(text), *_NAMED_INSIDE.findall(text)):
        if not re.fullmatch(r"[A-Z]+(_[A-Z]+)+|\d{1,7}", found):  # a variable's name, or a count
            yield from (found, unquote(found))


def _spellings(value: str) -> set[str]:
    """As it is, inside a JSON string, and inside a URL."""
    in_json = {json.dumps(value, ensure_ascii=only)[1:-1] for only in (True, False)}
    return {value, *in_json, quote(value, safe="", errors="replace")}


def masked_like(data: bytes, masked: bytes) -> bytes:
    """`data` with stars wherever `masked` has a mask, whose secret may since have been replaced."""
    result = bytearray(data)
    for stars in _STARS.finditer(masked, 0, len(data) + _SHORTEST):
        result[stars.start() : stars.end()] = stars[0]
    return bytes(result[: len(data)])


class Secrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        spelled = {form for v in values if len(v) >= _SHORTEST for form in _spellings(v)}
        self._values = sorted(spelled, key=len, reverse=True)
        self.longest = len(self._values[0]) if self._values else 0

    def mask(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, MASK)
        # A gap between messages may part a secret, and so may a terminal that wraps its lines.
        if self._values and "\n" in text:
            joined = text.replace("\r", "").replace("\n", "")
            for value in self._values:
                if value in joined:
                    text = re.sub("(?:\r?\n){0,2}".join(map(re.escape, value)), MASK, text)
        return text

    def are_in(self, data: bytes) -> bool:
        """Whether `mask_json` would find any in this JSON."""
        if not self._values:
            return False
        text = data.decode()
        joined = text.replace("\\r", "").replace("\\n", "")
        return any(value in text or value in joined for value in self._values)

    def may_follow(self, text: str) -> bool:
        """Whether the text ends in the beginning of a secret."""
        for value in self._values:
            at = max(0, len(text) - len(value) + 1)
            while (at := text.find(value[:TELLTALE], at)) >= 0:
                if value.startswith(text[at:]):
                    return True
                at += 1
        return False

    def mask_bytes(self, data: bytes) -> bytes:
        """Keeps the length, for files that refer to each other by offset."""
        for value in self._values:
            encoded = value.encode(errors="replace")
            data = data.replace(encoded, b"*" * len(encoded))
        return data

    def mask_json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.mask(value)
        # Plain loops: a comprehension or `map` would double the depth of the recursion.
        masked: Any = value
        if isinstance(value, dict):
            masked = {}
            for key, item in value.items():
                masked[self.mask(key)] = self.mask_json(item)
        elif isinstance(value, list | tuple):
            masked = []
            for item in value:
                masked.append(self.mask_json(item))
        return masked
