"""The one routine that starts a process if need be, and brings it to the record."""

import logging
from contextlib import AsyncExitStack
from functools import partial

import anyio

from acp_bridge._errors import BridgeError
from acp_bridge._providers.launch import plan_launch
from acp_bridge._providers.provider import Provider, quirks_of, trust_of, unlisted_globs
from acp_bridge._session.connection import Connection
from acp_bridge._session.handshake import Handshake
from acp_bridge._session.host import Host
from acp_bridge._session.jobs import Gate, wait_out
from acp_bridge._session.keeper import Keeper, Propose
from acp_bridge._session.planner import Planner
from acp_bridge._session.process import Process
from acp_bridge._session.questions import Answerer
from acp_bridge._session.queue import Backlog
from acp_bridge._session.records import still_forkable, unwatched_fork
from acp_bridge._store.tables import Stored
from acp_bridge._types import Offered
from acp_bridge.events import Notice

logger = logging.getLogger("acp_bridge")


def _as_it_is(stored: Stored) -> Stored:
    return stored


class Runner:
    """Whoever holds `activity` may use the process. Whoever holds `changes` may alter choices.

    Take `activity` first, or else only if it is free.
    """

    def __init__(self, host: Host, keeper: Keeper) -> None:
        self.host = host
        self.keeper = keeper
        self.backlog = Backlog(host.limits.queued_events)
        self.answerer = Answerer(keeper.id)
        self.activity = Gate(self._on_busy)
        self.changes = Gate()
        self.activity.owner = self.changes.owner = keeper.writing.owner = self
        self.connection: Connection | None = None
        self.last_offered: Offered | None = None
        """What the last start was offered, even if it then failed."""
        self._processes: list[Process] = []
        self._urgent = False

    @property
    def live(self) -> Connection | None:
        connection = self.connection  # once: the blocking API asks from other threads
        alive = connection and connection.alive and connection.process.client.child.running
        return connection if alive else None

    async def ready(self, propose: Propose = _as_it_is) -> Connection:
        """A process on the record, or on what `propose` makes of it, read back."""
        while True:
            if not (connection := self.live) or not self.fits_policy(connection):
                await self.stop()
                self.connection = connection = await self.connect(None, propose)
                self.last_offered = connection.offered
            if await connection.bring_to(propose(self.keeper.stored).record):
                return connection
            connection.process.end()

    def fits_policy(self, connection: Connection) -> bool:
        """Whether the process was launched with the trust that provider and policy now give."""
        trust = trust_of(self.keeper.provider, self.answerer.permissions)
        return connection.setup.trust == trust or not connection.planner.quirks.judges_folders

    async def ready_or_stop(self) -> Connection:
        """A saved choice that fails ends the process, so that its correction is deferred too."""
        await self.wait_for_changes()
        try:
            return await self.ready()
        except BaseException as error:
            if isinstance(error, Exception):
                self.end()
            await self.wait_for_ending()
            raise

    async def warm_up(self) -> None:
        before = self.live
        connection = await self.ready_or_stop()
        if connection is not before:
            for notice in connection.notices:
                self.backlog.put(notice)
        if connection.conversation == "forked":
            await self.keeper.update(connection.stamp)
        elif self.keeper.record.conversation == "borrowed":  # it goes by its transcript instead
            await self.keeper.update(
                lambda stored: Stored(stored.record._without_conversation(), connection.offered)
            )
        elif connection.offered != self.keeper.stored.offered:
            # Not the conversation's id: providers do not keep one that was never prompted.
            await self.keeper.update(lambda stored: stored._replace(offered=connection.offered))

    async def wait_for_changes(self) -> None:
        """A change that was asked for first goes first."""
        if self.changes.busy:
            async with self.changes.join():
                pass

    async def connect(self, provider: Provider | None, propose: Propose) -> Connection:
        """Start a process and open the conversation. Leaves nothing behind if it fails."""
        host = self.host
        async with AsyncExitStack() as held:
            # A switch would wait for the slot of the process that it is to replace.
            await host.slots.acquire(self, borrow=self._urgent or self.live is not None)
            held.callback(host.slots.release)
            await held.enter_async_context(self.keeper.lease())
            provider, stored = provider or self.keeper.provider, propose(self.keeper.stored)
            record = stored.record
            if not (fork_point := await host.store.run(partial(unwatched_fork, record))):
                record = await host.store.run(partial(still_forkable, record))
            count = await host.store.run(lambda tables: tables.count_messages(record.id))
            stored, has_transcript = stored._replace(record=record), count > record.history_start
            planner = Planner(provider.name, quirks_of(provider), unlisted_globs(provider))
            plan = await plan_launch(
                provider,
                record.cwd,
                planner.launch_model(record.model),
                trust=trust_of(provider, self.answerer.permissions),
                options=record.config_options,
                may_install=host.may_install,
                watchdog=host.watchdog,
                report=self.report,
            )
            async with host.starting:
                process = Process(host, plan, held.pop_all(), self.backlog, self.answerer)
                self._processes = [*(p for p in self._processes if not p.ended.is_set()), process]
                handshake = Handshake(
                    process, provider, planner, stored, has_transcript, fork_point
                )
                try:
                    with anyio.move_on_after(provider.timeouts.start):
                        return await handshake.run(elicitation=bool(self.answerer.on_elicitation))
                except BaseException:
                    await process.stop()
                    raise
        await process.stop()
        raise BridgeError(
            "timeout",
            f"{provider.name} did not start within {provider.timeouts.start:g} s: it stalled at "
            f"{handshake.phase}. Try again, or raise Timeouts.start."
            + (process.client.stderr_tail if handshake.phase != "launch" else ""),
            retryable=True,
        )

    def hurry(self) -> None:
        """A live session waits for this one's work, which therefore must not wait for a slot."""
        self._urgent = self.activity.busy
        self.host.slots.admit(self)

    def end(self) -> None:
        for process in self._processes:
            process.end()

    async def stop(self) -> None:
        self.end()
        await self.wait_for_ending()

    async def wait_for_ending(self) -> None:
        """Wait out every process that is on its way, so that an error leaves none behind."""
        for process in list(self._processes):
            if not process.alive:
                await wait_out(process.ended)
        if self.connection and self.connection.process.ended.is_set():
            self.connection = None
        self._processes = [process for process in self._processes if not process.ended.is_set()]

    def report(self, text: str) -> None:
        logger.warning("%s", text)
        self.backlog.put(Notice(text=text))

    def _on_busy(self, busy: bool) -> None:
        self._urgent = False
        if self.connection:
            self.connection.process.set_busy(busy)
