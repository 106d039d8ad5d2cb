"""The providers that a bridge knows by name, and which of them a record belongs to."""

from collections.abc import Sequence

from acp_bridge._model.errors import BridgeError, quote, suggest
from acp_bridge._model.identity import is_owner
from acp_bridge._model.provider import Provider
from acp_bridge._providers.bases import BASES


class Registry:
    def __init__(self, providers: Sequence[Provider]) -> None:
        if not isinstance(providers, Sequence) or not all(
            isinstance(p, Provider) for p in providers
        ):
            raise BridgeError("invalid_argument", "providers must be a list of Provider objects.")
        self._given = {provider.name: provider for provider in providers}
        if len(self._given) < len(providers):
            raise BridgeError("invalid_argument", "Two providers have the same name. Rename one.")

    def get(self, provider: str | Provider) -> Provider:
        if isinstance(provider, Provider):
            return provider
        if isinstance(provider, str) and provider in BASES and provider not in self._given:
            self._given[provider] = Provider(name=provider)
        if isinstance(provider, str) and provider in self._given:
            return self._given[provider]
        known = suggest(provider, {**BASES, **self._given}, "Define it, or use one of")
        raise BridgeError(
            "invalid_argument",
            f"There is no provider {quote(provider)}. {known}",
            remedy="define_provider",
        )

    def owner_of(self, name: str, digest: str, held: Provider | None) -> Provider:
        """The provider that a record belongs to: the one in use, or else the one of its name."""
        if held and is_owner(held, digest):
            return held
        if held and name not in self._given and name not in BASES:
            raise _mismatch(name)
        return _checked(self.get(name), name, digest)

    def to_open(
        self, name: str, digest: str, given: Provider | None, held: Provider | None, rebind: bool
    ) -> Provider:
        if rebind:
            return given or self.get(name)
        return _checked(given, name, digest) if given else self.owner_of(name, digest, held)


def check_same_name(name: str, provider: Provider) -> None:
    if provider.name != name:
        raise BridgeError(
            "owner_mismatch",
            f"The session runs on {quote(name)}, not on {quote(provider.name)}. Name that "
            "provider, or move the session to this one.",
            remedy="rebind",
        )


def _checked(provider: Provider, name: str, digest: str) -> Provider:
    if not is_owner(provider, digest):
        raise _mismatch(name)
    return provider


def _mismatch(name: str) -> BridgeError:
    return BridgeError(
        "owner_mismatch",
        f"The session was made with a provider {quote(name)} whose base or command, system prompt, "
        "MCP servers or identity differ from this one's. Open it with that provider, or pass "
        "rebind=True to move it to this one.",
        remedy="rebind",
    )
