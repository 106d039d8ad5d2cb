"""The models of all the providers that are offered, known without a process."""

import logging
import math
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

import anyio
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync

from acp_bridge._api.bridge import Bridge
from acp_bridge._as_agent.listing import (
    NO_MODEL,
    Listing,
    list_options,
    list_provider,
    read_listing,
    write_listing,
)
from acp_bridge._model.errors import BridgeError, quote, suggest
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Option
from acp_bridge._model.values import check_id
from acp_bridge._util.waiting import Signal

logger = logging.getLogger("acp_bridge")

_FRESH_FOR = timedelta(days=1)
_GRACE_SECONDS = 4


class Catalogue:
    """Owns each provider's `Listing`.

    Args:
        bridge: One that saves no session, in which providers are started to be asked.
        directory: Where the listings are saved.
    """

    def __init__(self, bridge: Bridge, providers: Sequence[Provider], directory: Path) -> None:
        self.changed = Signal()
        """Wakes when an attempt to list a provider has ended."""
        self.problems: dict[str, BridgeError] = {}
        """Why a provider has no models here, by its name."""
        self._bridge = bridge
        self._providers = {provider.name: provider for provider in providers}
        self._directory = directory
        self._listings: dict[str, Listing] = {}
        self._locks = {name: anyio.Lock() for name in self._providers}
        self._under_way: set[str] = set()

    async def open(self, tasks: TaskGroup) -> None:
        """Read what is saved. What is missing or old is listed in the background."""
        self._tasks = tasks
        for name, provider in self._providers.items():
            listing = await run_sync(read_listing, self._directory, provider)
            if listing:
                self._listings[name] = listing
            if not (listing and listing.models) or _is_old(listing):
                self._list_soon(name)

    def __iter__(self) -> Iterator[tuple[str, Listing]]:
        """The providers that have models, in the order in which they were given."""
        listings = ((name, self.listing(name)) for name in self._providers)
        return ((name, listing) for name, listing in listings if listing.models)

    def listing(self, name: str) -> Listing:
        return self._listings.get(name) or Listing()

    def offers(self, name: str) -> bool:
        return name in self._providers

    def learn_from_turn(self, name: str, failure: BaseException | None) -> None:
        """List the provider again if the turn has shown that its list is out of date."""
        has_models = bool(self.listing(name).models)
        kind = failure.kind if isinstance(failure, BridgeError) else None
        is_wrong = kind in ("unknown_model", "auth_required") if has_models else failure is None
        if is_wrong and self.offers(name) and name not in self._under_way:
            self._list_soon(name)

    async def settle(self) -> None:
        """Wait for the providers that were never listed, for as long as their lists keep coming.

        One that is left behind is saved as having failed, so that it delays no later start.
        """
        while awaited := self._awaited():
            with anyio.move_on_after(
                _GRACE_SECONDS if self._has_models() else math.inf
            ) as patience:
                await self.changed.wait()
            if patience.cancelled_caught:
                for name in awaited:
                    await self._note_failure(name)

    async def first(self) -> tuple[Provider, str | None]:
        """The provider and the model that a new session begins with."""
        if not self._has_models():  # The user may have logged in since the last try.
            for name in self._providers.keys() - self._under_way:
                self._list_soon(name)
        await self.settle()
        for name, listing in self:
            return self._providers[name], listing.default
        if not self._providers:
            message = "No provider is installed and has a key or a login. Set one up, and restart."
            raise BridgeError("auth_required", message)
        problems = [self.problems[name] for name in self._providers]
        raise BridgeError(problems[0].kind, "\n".join(problem.message for problem in problems))

    async def find(self, value: object) -> tuple[Provider, str | None, tuple[Option, ...]]:
        """What a value of the picker stands for: a provider, its model, and that one's options.

        Starts the provider only if nothing is saved of that model, and raises if it is refused.
        """
        name, model = self._parted(check_id(value, "A model id"))
        provider = self._providers[name]
        if model not in self.listing(name).options:
            async with self._locks[name]:
                if not self.listing(name).models:
                    await self._save(name, await list_provider(self._bridge, provider))
                listing = self.listing(name)
                if model not in listing.options:
                    asked = {model: await list_options(self._bridge, provider, model)}
                    more = {"options": listing.options | asked}
                    await self._save(name, listing.model_copy(update=more))
        listing = self.listing(name)
        is_unnamed = model == NO_MODEL and listing.default is None
        return provider, None if is_unnamed else model, listing.options.get(model, ())

    def _parted(self, value: str) -> tuple[str, str]:
        """Both a provider's name and a model's id may have colons of their own."""
        for name in sorted(self._providers, key=len, reverse=True):
            if value.startswith(f"{name}:"):
                return name, value.removeprefix(f"{name}:")
        ids = [f"{name}:{model.value}" for name, listing in self for model in listing.models]
        problem = f"{quote(value)} is not PROVIDER:MODEL with a provider that is offered here."
        raise BridgeError("unknown_model", f"{problem} {suggest(value, ids)}")

    def _has_models(self) -> bool:
        return any(listing.models for listing in self._listings.values())

    def _awaited(self) -> set[str]:
        """With no model at all, even a provider that failed the last time is worth the wait."""
        return (
            self._under_way - self._listings.keys() if self._has_models() else set(self._under_way)
        )

    def _list_soon(self, name: str) -> None:
        self._under_way.add(name)
        self._tasks.start_soon(self._list, name)

    async def _list(self, name: str) -> None:
        try:
            async with self._locks[name]:
                await self._save(name, await list_provider(self._bridge, self._providers[name]))
        except BridgeError as error:
            logger.warning("The models of %s cannot be listed: %s", name, error)
            if error.kind == "auth_required":  # After any other failure, an old list stays.
                await self._save(name, Listing())
            if not self.listing(name).models:
                self.problems[name] = error
                await self._note_failure(name)
        finally:
            self._under_way.remove(name)
            self.changed.wake()

    async def _note_failure(self, name: str) -> None:
        """This process or another may have listed it meanwhile, and that list must stay."""
        provider = self._providers[name]
        saved = await run_sync(read_listing, self._directory, provider)
        if name not in self._listings:
            self._listings[name] = saved or Listing()
            if not saved:
                await run_sync(write_listing, self._directory, provider, Listing())

    async def _save(self, name: str, listing: Listing) -> None:
        """The file comes first, since a client may leave as soon as it has seen the models."""
        await run_sync(write_listing, self._directory, self._providers[name], listing)
        self._listings[name] = listing
        self.problems.pop(name, None)
        self.changed.wake()


def _is_old(listing: Listing) -> bool:
    return abs(datetime.now(UTC) - listing.listed_at) > _FRESH_FOR
