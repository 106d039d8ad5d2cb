"""Whether the name in a reply is that of another model than the one that was asked for.

APIs answer with a dated snapshot, with the words in another order, with the model behind an alias
or a deployment, or with a file. So a difference alone proves nothing.
"""

import re

from acp_bridge._gateway import prices

_FILE = re.compile(r"^([/~]|\.+/|[a-z]:\\)|\.(gguf|ggml|bin|safetensors|llamafile)$")
_SNAPSHOT = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8}|\d\d-\d\d(?:\d\d)?|\d{3,4})(?![a-z0-9])")
# A context size, a cloud's revision, a reseller's tag such as `:free`, and a stage of release.
_DECORATION = re.compile(r"\[\w+\]$|-v\d+(:\d+$|(?=@))|:[a-z]+$|-(latest|preview|exp)\b")
_FAMILIES = {"claude", "deepseek", "gemini", "glm", "gpt", "grok", "kimi", "llama", "o", "qwen"}
# With a family and a version, these name a model even if it is newer than the list of prices.
_KINDS = {"fable", "haiku", "opus", "sonnet", "codex", "mini", "nano", "flash", "lite", "pro"}
_KINDS |= {"air", "coder", "k", "max", "plus", "v"}


def is_file(name: str) -> bool:
    return bool(_FILE.search(name.lower()))


def is_respelling(asked: str, answered: str) -> bool:
    """Whether the answer has the same words, or is a file's name, which may be anything."""
    if is_file(answered):
        return True
    dates = [date.replace("-", "") for date in _SNAPSHOT.findall(f"{asked} {answered}")]
    return _parts(asked) == _parts(answered) and len({date[-4:] for date in dates}) < 2


def is_another_model(asked: str, answered: str) -> bool:
    """Whether both names are known, as those of two models."""
    if is_respelling(asked, answered):
        return False
    if _is_plain(asked) and _is_plain(answered):
        return True
    wanted, got = prices.listed_as(asked), prices.listed_as(answered)
    if not wanted or not got or wanted == got:
        return False
    # An id with no version, such as `deepseek-reasoner`, moves from model to model of its family.
    (words, version), (other_words, other_version) = _parts(asked), _parts(answered)
    return bool(version and other_version) or words.isdisjoint(other_words)


def _is_plain(name: str) -> bool:
    """Whether it has a family and a version, and no word that someone may have made up."""
    words, version = _parts(name)
    return bool(version and words & _FAMILIES) and words <= _FAMILIES | _KINDS


def _parts(name: str) -> tuple[set[str], str]:
    """Its words and its version. Azure writes 3.5 as 35, and Anthropic 4 as 4-0."""
    bare = _SNAPSHOT.sub("", _DECORATION.sub("", name.lower().rpartition("/")[2]))
    numbers = re.findall(r"\d+", bare)
    if numbers[-1:] == ["0"]:
        numbers.pop()
    return set(re.findall(r"[a-z]+", bare)), "".join(numbers)
