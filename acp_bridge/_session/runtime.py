"""The one routine that starts a process if need be, and brings it to the record."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import get_args

from anyio.to_thread import run_sync

from acp_bridge._acp.usage import UsedBetweenTurns
from acp_bridge._model import snapshot as steps
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import (
    AgentInfo,
    Confinement,
    ElicitationCallback,
    Offered,
    Permissions,
)
from acp_bridge._providers.bases import profile_of, trust_of
from acp_bridge._providers.confinement import is_confinable, is_exempt
from acp_bridge._providers.launch import Plan, can_hold_writes, plan_launch
from acp_bridge._providers.modes import unasking
from acp_bridge._providers.retired import PassedOverError
from acp_bridge._providers.setup import Rights
from acp_bridge._runner.cautions import untested_version
from acp_bridge._runner.change import Options
from acp_bridge._runner.grants import Grants
from acp_bridge._runner.host import Host
from acp_bridge._runner.planner import Planner
from acp_bridge._runner.process import AgentProcess
from acp_bridge._runner.session import AgentSession, Choices
from acp_bridge._runner.spares import Spares
from acp_bridge._session import late_usage
from acp_bridge._session.arguments import Callbacks
from acp_bridge._session.conversation import open_conversation, survives_loss
from acp_bridge._session.conversation_copy import ConversationCopy
from acp_bridge._session.feed import Feed
from acp_bridge._session.policy import check_modes, rights_of
from acp_bridge._session.read_only import check_options, read_only
from acp_bridge._session.record import Edit, Record, as_it_is
from acp_bridge._session.scheduler import Scheduler, current_request
from acp_bridge._store.errors import lease_lost
from acp_bridge._store.rows import Stored
from acp_bridge._tools.function import Tool
from acp_bridge._tools.server import ToolServer
from acp_bridge._util import spans
from acp_bridge._util.waiting import Signal, wait_shielded
from acp_bridge.events import Event, ModelRequest, Notice

logger = logging.getLogger("acp_bridge")


def _choices(stored: Stored) -> Choices:
    return Choices(stored.record.model, stored.record.config_options)


@dataclass(frozen=True)
class _Start:
    """All that is settled before a process is started, or a spare is taken."""

    stored: Stored
    plan: Plan
    tools: ToolServer | None
    at_exit: AsyncExitStack
    """Closed once the process has gone, while the lease is still held."""


class Runtime:
    """Owns which process is current, and is that process's `Owner`.

    The scheduler lets one request at a time use it, so it needs no lock.
    """

    def __init__(
        self,
        host: Host,
        scheduler: Scheduler,
        record: Record,
        files: ConversationCopy,
        feed: Feed,
        callbacks: Callable[[], Callbacks],
    ) -> None:
        self.session_id = record.id
        self.started = Signal()
        self.providers_used: dict[str, Provider] = {}
        """By name. One that was given in a call is known nowhere else once it is switched from."""
        record.on_lease(self._follow_lease)
        self._host = host
        self._scheduler = scheduler
        self._record = record
        self._files = files
        self._feed = feed
        self._callbacks = callbacks
        self._agent: AgentSession | None = None
        self._conversation_is_saved = False
        self._processes: dict[AgentProcess, Sequence[Tool]] = {}
        """Each with the tools that it was told of. Never changed in place: tasks loop over it."""
        self._last_offer: Offered | None = None
        self._on_start: Callable[[AgentSession], None] = lambda agent: None
        self._told: set[str] = set()
        """The notices that are given once, and not for each process."""
        self._unstated: Permissions = "read"
        """The policy if the caller gave none. It follows the mode that was last applied."""
        self.grants = Grants()
        self._holds_old_grants: AgentSession | None = None
        self._loss: BridgeError | None = None
        self._cost_cap: float | None = None

    @property
    def permissions(self) -> Permissions:
        return self._callbacks().permissions or self._unstated

    @property
    def rights(self) -> Rights:
        return rights_of(self.permissions)

    @property
    def on_elicitation(self) -> ElicitationCallback | None:
        return self._callbacks().on_elicitation

    @property
    def live(self) -> AgentSession | None:
        agent = self._agent  # once: the blocking API asks from other threads
        return agent if agent and agent.process.running else None

    @property
    def holds_slot(self) -> bool:
        return any(not process.ended.is_set() for process in self._processes)

    @property
    def offer(self) -> Offered | None:
        """The latest that is known, even from a start that then failed."""
        agent = self.live
        if agent:
            return agent.offered
        return self._record.stored.offered or self._last_offer

    @property
    def agent_info(self) -> AgentInfo | None:
        offer = self.offer
        return offer.agent if offer else None

    @property
    def confinement(self) -> Confinement | None:
        agent = self.live
        confined = agent.process.plan.confined if agent else None
        return confined.summary if confined else None

    def publish(self, event: Event) -> None:
        """Take an event that belongs to no turn."""
        if isinstance(event, UsedBetweenTurns):
            if self._agent:
                late_usage.add_stated(self._record, self._host.tasks, event.usage, self._agent)
            return
        if isinstance(event, ModelRequest):
            late_usage.add_witnessed(self._record, self._host.tasks, event.usage)
        self._feed.put(event)

    async def confirm_lease(self) -> None:
        await self._record.confirm_lease()

    async def ready(self, edit: Edit = as_it_is, *, borrow: bool = False) -> AgentSession:
        """A process on the record, or on what `edit` makes of it, read back."""
        while True:
            await self._follow_mode(self._record.provider, edit(self._record.stored))
            await self._end_if_sandbox_is_stale()
            agent = self.live
            if not agent or not self._is_up_to_date(agent):
                await self.stop()
                agent = await self._start(None, edit, borrow)
                self._make_current(agent)
                if agent.origin == "copied":  # Otherwise each start that fails would leave a copy.
                    await self.save_conversation(agent)
            choices = _choices(edit(self._record.stored))
            try:
                if await agent.apply(choices):
                    # Only now is it known which of the options are modes.
                    self._check_modes(choices.options, agent.provider, agent.offered)
                    confined = bool(agent.process.plan.confined)
                    check_options(choices.options, agent.provider, agent.offered, confined=confined)
                    return agent
            except BridgeError as error:
                if not self.recover_from(error):
                    raise
            agent.process.end()

    def begin_cap(self, cost: float | None) -> None:
        """A provider's own cap is for a process's life, so the turn gets a process of its own."""
        self._cost_cap = cost

    def end_cap(self) -> None:
        self._cost_cap = None
        if self._agent and self._agent.setup.cost_cap:
            self.end()

    def recover_from(self, error: BridgeError) -> bool:
        """True if the open conversation has proved lost, and the next start will replace it."""
        is_lost = error.kind == "conversation_lost"
        recovers = is_lost and survives_loss(self._record, self._files)
        if recovers:
            self._loss = error
        return recovers

    async def ready_or_stop(self, *, borrow: bool = False) -> AgentSession:
        """A saved choice that fails ends the process, so that its correction is deferred too."""
        try:
            return await self.ready(borrow=borrow)
        except BaseException as error:
            if isinstance(error, Exception):
                self.end()
            await self.wait_for_ending()
            raise

    def is_ready(self, agent: AgentSession) -> bool:
        """Whether no choice or policy has changed since `ready` returned it."""
        choices = _choices(self._record.stored)
        forbids_modes = self._callbacks().permissions in ("deny", "read")
        if forbids_modes and unasking(choices.options, agent.provider, agent.offered):
            return False
        return agent.choices == choices and self._is_up_to_date(agent)

    async def warm_up(self, *, borrow: bool = False) -> None:
        """Get ready with no prompt to send."""
        before, agent = self.live, await self.ready_or_stop(borrow=borrow)
        while not self.is_ready(agent):  # a callback has changed something
            agent = await self.ready_or_stop(borrow=borrow)
        if agent is not before:
            for notice in agent.notices:
                self.publish(notice)
        if agent.origin == "forked":
            await self.save_conversation(agent)
            return

        def offer_only(stored: Stored) -> Stored:
            # Not the conversation's id: providers do not keep one that was never prompted.
            snapshot = stored.record
            if steps.is_borrowed(snapshot):  # it goes by its transcript instead
                snapshot = steps.without_conversation(snapshot)
            return Stored(snapshot, agent.offered)

        await self._record.ensure(offer_only)

    def with_conversation(self, agent: AgentSession) -> Edit:
        """Brings a record up to date with the process's conversation, offer and cost."""
        is_saved, offered, cost = self._conversation_is_saved, agent.offered, agent.lasting_cost
        mode = agent.strayed_mode

        def edit(stored: Stored) -> Stored:
            snapshot = stored.record
            if not is_saved:
                snapshot = steps.opened(snapshot, agent.id, agent.origin)
            return Stored(steps.changed(snapshot, cost_total=cost, strayed_mode=mode), offered)

        return edit

    @property
    def is_saved(self) -> bool:
        """Whether the record has the current process's conversation, and `on_change` knows."""
        return self._conversation_is_saved and not self._record.owes_announcement

    async def save_conversation(self, agent: AgentSession) -> None:
        await self._record.ensure(self.with_conversation(agent))
        if not self._conversation_is_saved:
            await self._files.claim(agent)
        self._conversation_is_saved = True

    async def replace(self, provider: Provider, edit: Edit) -> None:
        """Switch a live session. The old process runs until the new one is ready and saved."""
        was_unstated = self._unstated
        try:
            await self._follow_mode(provider, edit(self._record.stored))
            await self._replace(provider, edit)
        except BaseException:
            self._unstated = was_unstated
            raise

    async def _replace(self, provider: Provider, edit: Edit) -> None:
        old, new = self._processes, await self._start(provider, edit, borrow=True)
        try:
            await new.apply(_choices(edit(self._record.stored)))  # it was launched for these
            await self._record.update(
                lambda stored: Stored(edit(stored).record, new.offered), provider=provider
            )
        except BaseException:
            await new.process.stop()
            raise
        self._make_current(new)
        for process in old:
            await process.stop()

    def set_busy(self) -> None:
        if self._agent:
            self._agent.process.set_busy()

    def set_idle(self) -> None:
        if self._agent:
            self._agent.process.set_idle()
            self.end_if_too_free()

    def end_if_too_free(self) -> None:
        """A narrower policy must also stop the commands that run on between turns."""
        agent, order = self._agent, get_args(Rights)
        if not (agent and agent.process.idle and is_confinable(agent.provider)):
            return
        if order.index(self.rights) < order.index(agent.setup.rights):
            agent.process.end()

    def describe(self, provider: Provider | None = None, edit: Edit = as_it_is) -> spans.Attributes:
        """The session, as its spans name it."""
        provider, model = provider or self._record.provider, edit(self._record.stored).record.model
        return spans.about(provider.name, profile_of(provider).vendor, self.session_id, model)

    def watch_starts(self, callback: Callable[[AgentSession], None]) -> None:
        """It is given each process that becomes the current one."""
        self._on_start = callback

    def forget_offer(self) -> None:
        self._last_offer = None

    def forget_grants(self) -> None:
        """The policy is about to change. An agent forgets a standing grant only by restarting."""
        if self.grants.has_standing:
            self._holds_old_grants = self._agent
        self.grants = Grants()

    def end(self) -> None:
        for process in self._processes:
            process.end()

    async def stop(self) -> None:
        self.end()
        await self.wait_for_ending()

    async def wait_for_ending(self) -> None:
        """Wait out every process that is on its way, so that an error leaves none behind."""
        for process in self._processes:
            if not process.alive:
                await wait_shielded(process.ended)
        if self._agent and self._agent.process.ended.is_set():
            self._agent = None
        self._processes = {p: tools for p, tools in self._processes.items() if not p.ended.is_set()}

    def warn(self, text: str) -> None:
        logger.warning("%s", text)
        self.publish(Notice(text=text))

    def _follow_lease(self) -> None:
        """No process outlives the lease."""
        for process in self._processes:
            process.end_at(self._record.deadline)
        if self._record.has_lost_lease:
            error = lease_lost(self.session_id)
            self.publish(Notice(severity="error", text=str(error)))
            for process in self._processes:
                process.abort(error)

    def _is_up_to_date(self, agent: AgentSession) -> bool:
        """Whether it was launched with the tools and the policy that the session now has."""
        if self._processes.get(agent.process, ()) != (self._callbacks().tools or ()):
            return False
        if agent.setup.cost_cap != self._cost_cap:
            return False
        if agent is self._holds_old_grants:
            return False
        provider, rights = self._record.provider, self.rights
        if agent.provider.sandbox != provider.sandbox:
            return False
        # Only a start can make a sandbox, change one, or find that "write" can have none.
        sandbox_matters = is_confinable(provider) or (rights == "write" and not is_exempt(provider))
        if sandbox_matters and agent.setup.rights != rights:
            return False
        allows_all = rights in ("write", "all")
        if agent.profile.depends_on_policy and agent.setup.allows_all != allows_all:
            return False
        return not agent.profile.folder or agent.setup.trust == trust_of(provider, rights)

    async def _end_if_sandbox_is_stale(self) -> None:
        agent = self.live
        confined = agent.process.plan.confined if agent else None
        if not (confined and confined.versions):
            return
        if await run_sync(confined.has_lost_its_hold):
            self.end()

    async def _follow_mode(self, provider: Provider, stored: Stored) -> None:
        """With no policy given, a mode that does not ask means "write" where that can be held."""
        snapshot, offered = stored
        self._check_modes(snapshot.config_options, provider, offered)
        is_unstated = self._callbacks().permissions is None and not read_only.get()
        means_write = is_unstated and bool(unasking(snapshot.config_options, provider, offered))
        if means_write:
            means_write = await run_sync(
                can_hold_writes, provider, snapshot.cwd, snapshot.additional_dirs
            )
        self._unstated = "write" if means_write else "read"

    def _check_modes(self, options: Options, provider: Provider, offered: Offered | None) -> None:
        check_modes(options, provider, offered, self._callbacks().permissions)

    def _tools(self) -> tuple[tuple[Tool, ...], Permissions]:
        return self._callbacks().tools or (), self.permissions

    def _make_current(self, agent: AgentSession) -> None:
        self._agent, self._conversation_is_saved, self._last_offer = agent, False, agent.offered
        gaps = [Notice(severity="warning", text=text) for text in agent.process.plan.notices]
        for notice in (untested_version(agent.process.agent, agent.profile), *gaps):
            if notice and notice.text not in self._told:
                self._told.add(notice.text)
                agent.notices.append(notice)
        self.providers_used[agent.provider.name] = self._record.provider
        self._on_start(agent)
        self.started.wake()

    async def _start(self, provider: Provider | None, edit: Edit, borrow: bool) -> AgentSession:
        """Start a process and open the conversation. Leaves nothing behind if it fails."""
        tracer = spans.tracer()
        if not tracer:
            return await self._open_supported(provider, edit, borrow)
        with spans.start_span(tracer, self.describe(provider, edit)) as span:
            agent = await self._open_supported(provider, edit, borrow)
            spans.note_start(span, agent.offered.agent, agent.origin, agent.process.was_spare)
            return agent

    async def _open_supported(
        self, provider: Provider | None, edit: Edit, borrow: bool
    ) -> AgentSession:
        """A program on PATH may prove too old once it runs. The second try takes the pinned one."""
        try:
            return await self._open(provider, edit, borrow)
        except PassedOverError:
            return await self._open(provider, edit, borrow)

    async def _open(self, provider: Provider | None, edit: Edit, borrow: bool) -> AgentSession:
        host = self._host
        loss, self._loss = self._loss, None
        async with AsyncExitStack() as held:
            # A spare first, since asking for a slot may evict it.
            spares = host.spares.get((provider or self._record.provider).name)
            if spares:
                # A switch cannot start again if the model proves to be unlisted.
                start = await self._prepare(provider, edit, held, None if provider else spares)
                process = await spares.take(start.plan, bool(self.on_elicitation))
                if process:
                    process.hand_over(start.plan, self, held.pop_all())
                    agent = await self._converse(process, start, loss)
                    spares.note_offer(agent)
                    return agent
                await held.aclose()  # other hosts are not shut out during a wait for a slot
            latest_call = current_request().latest_in_queue
            slot = held.enter_context(host.pool.reserve(borrow=borrow, latest_call=latest_call))
            if not slot.is_set():
                with self._scheduler.held_up(partial(host.pool.borrow, slot)):
                    await slot.wait()
            start = await self._prepare(provider, edit, held)
            async with host.starting:
                process = AgentProcess(host, start.plan, self, slot, held.pop_all())
                return await self._converse(process, start, loss)

    async def _prepare(
        self,
        provider: Provider | None,
        edit: Edit,
        held: AsyncExitStack,
        spares: Spares | None = None,
    ) -> _Start:
        """Take the lease and plan the launch. What must last as long as it goes on `held`."""
        host, record = self._host, self._record
        await held.enter_async_context(record.lease())
        at_exit = await held.enter_async_context(AsyncExitStack())
        provider, stored = provider or record.provider, edit(record.stored)
        tools = ToolServer(self._tools) if self._callbacks().tools else None
        if tools:
            provider = await tools.start(provider, host.tasks, held)
        at_launch = Planner.of(provider).launch_model(stored.record.model)
        plan = await plan_launch(
            provider,
            stored.record.cwd,
            None if at_launch and spares and spares.may_list(at_launch) else at_launch,
            rights=self.rights,
            granted=self.grants.standing_commands if self.rights == "ask" else (),
            hidden=host.hidden,
            options=stored.record.config_options,
            additional_dirs=stored.record.additional_dirs,
            session_id=record.id,
            model=stored.record.model,
            cost_cap=self._cost_cap,
            may_install=host.may_install,
            watchdog=host.watchdog,
            report=self.warn,
        )
        return _Start(stored, plan, tools, at_exit)

    async def _converse(
        self, process: AgentProcess, start: _Start, loss: BridgeError | None
    ) -> AgentSession:
        """Take charge of the process, and give it the session's conversation."""
        self._processes = {**self._processes, process: start.tools.tools if start.tools else ()}
        self._follow_lease()
        try:
            if not process.was_spare:
                await process.initialize(takes_forms=bool(self.on_elicitation))
            if start.tools:
                start.tools.serve_for(process)
            with process.starting():
                agent = await open_conversation(
                    process, self._record, self._files, start.stored, loss
                )
        except BaseException:
            await process.stop()
            raise
        start.at_exit.push_async_callback(self._files.after_exit, agent)
        for path in start.stored.record.additional_dirs:
            if path not in start.plan.setup.additional_dirs:
                agent.warn(f"The additional directory {path} is gone, and is left out.")
        return agent
