"""One provider process's life, from `around_process` to the last of its descendants."""

import logging
import math
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import (
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import replace
from typing import TYPE_CHECKING

import anyio
from anyio.to_thread import run_sync

from acp_bridge._acp import verbs
from acp_bridge._acp.agent import Agent
from acp_bridge._acp.client import Client
from acp_bridge._acp.paths import paths_named
from acp_bridge._gateway import prices
from acp_bridge._model.errors import BridgeError, quote, suggest
from acp_bridge._model.types import Launch, Permissions
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.confinement import blame_sandbox, is_exempt, readable_elsewhere
from acp_bridge._providers.launch import Plan, not_found, secrets_of
from acp_bridge._runner.gateway import through_gateway
from acp_bridge._runner.pool import Slot
from acp_bridge._runner.resources import Owner, Resources
from acp_bridge._runner.router import Router
from acp_bridge._transport.peer import Tap
from acp_bridge._transport.process import spawn
from acp_bridge._util.jobs import stray_cancel
from acp_bridge._util.secrets import Secrets
from acp_bridge._util.waiting import Signal, Timeout, wait_shielded
from acp_bridge.events import Event, Notice, ToolCall

if TYPE_CHECKING:
    from acp_bridge._gateway.monitor import Monitor

logger = logging.getLogger("acp_bridge")

_LEND_AFTER_SECONDS = 1  # most callers answer sooner, and then the limit is never passed


class AgentProcess:
    """Owns the child, in a task of its own so that it outlasts the call that started it.

    `initialize` leaves it ready for a conversation, which `opening.py` then gives it.
    """

    client: Client
    router: Router
    agent: Agent

    def __init__(
        self, resources: Resources, plan: Plan, owner: Owner, slot: Slot, held: AsyncExitStack
    ) -> None:
        """`held` is closed once the process has gone. It holds the slot, and may hold more."""
        self.provider = plan.provider
        self.profile = profile_of(plan.provider)
        self.limits = resources.limits
        self.plan = plan
        """Once launched, what `around_process` made of it."""
        self.monitor: Monitor | None = None
        """Its gateway's, if it has one."""
        self.ended = anyio.Event()
        self.dismissed = False
        """Whether it was told to end."""
        self.idle = False
        self.was_spare = False
        self._aliases: Mapping[str, str] = {}
        self._resources = resources
        self._pool = resources.pool
        self._owner = owner
        self._slot = slot
        self._held = held
        self._scope = anyio.CancelScope(shield=True)
        self._launched = anyio.Event()
        self._start_timeout = Timeout(plan.provider.timeouts.start)
        self._running = False
        self._error: Exception | None = None
        self._deadline = math.inf
        self._idle_changed = Signal()
        self._blocked_changed = Signal()
        resources.tasks.start_soon(self._live)

    @property
    def alive(self) -> bool:
        return self._running and self.client.open

    @property
    def permissions(self) -> Permissions:
        return self._owner.permissions

    @property
    def running(self) -> bool:
        """As `alive`, but asks the system, which hears of an exit before the event loop does."""
        return self.alive and self.client.child.running and time.monotonic() < self._deadline

    def is_model(self, chosen: str, model: str) -> bool:
        """Whether running this model honours that choice."""
        same_model = self.profile.routing.same_model
        meant = [target for name, target in self._aliases.items() if same_model(chosen, name)]
        return any(same_model(each, model) for each in (chosen, *meant))

    async def initialize(self, *, takes_forms: bool = False) -> None:
        with self._explaining_timeout():
            await self._start_timeout.wait(self._launched)
        if not self._running:
            raise self._error or RuntimeError("around_process hid the failure of a launch.")
        with self.starting():
            self.agent = await verbs.initialize(
                self.client, elicitation=takes_forms, meta=self.profile.client_meta
            )
            await self.plan.refuse_if_retired(self.client.settings.agent)
            await self._authenticate()

    def hand_over(self, plan: Plan, owner: Owner, held: AsyncExitStack) -> None:
        """Give a running spare to a session, which has planned the same launch for its folder."""
        was, provider = self.plan, plan.provider
        launch = replace(was.launch, cwd=plan.launch.cwd, session_id=plan.launch.session_id)
        setup = plan.setup
        if was.direct:  # the gateway's address stays
            base_url, given = was.setup.base_url, was.setup.given
            setup = replace(setup, base_url=base_url, given=given, behind_gateway=True)
        self.provider = provider
        self.plan = replace(was, provider=provider, launch=launch, setup=setup, scope=plan.scope)
        self.was_spare = True
        self._owner = self.router.owner = owner
        self._held.push_async_exit(held)
        self._start_timeout = Timeout(provider.timeouts.start)
        self.client.secrets = secrets = secrets_of(
            provider, plan.launch, was.direct or launch, launch
        )
        self.client.peer.tap = self._tap(secrets)
        self.router.observer.started(launch, setup)
        pid = self.client.child.pid
        logger.info("Session %s took the spare %s (pid %d).", owner.session_id, provider.name, pid)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """The calls made in the block share what is left of `Timeouts.start`."""
        try:
            with self._explaining_timeout(), self.client.within(self._start_timeout):
                yield
        except BridgeError as error:
            if self.plan.confined:
                blame_sandbox(error, self.plan.confined)
            raise

    def end(self) -> None:
        """Begin to end the process. It is no longer alive from this moment."""
        if not self.ended.is_set():
            self.dismissed = True
            self._pool.leaving(self._slot)
            if self._running:
                self.client.end()
            else:
                self._scope.cancel()

    def end_at(self, deadline: float) -> None:
        """Have it ended at that `time.monotonic()`, even if the host is frozen by then."""
        self._deadline = deadline
        if self._running:
            self.client.child.end_at(deadline)

    def abort(self, error: BridgeError) -> None:
        """As `end`, and the calls that wait for it raise `error`."""
        self._error = self._error or error
        if self._running:
            self.client.blame(error)
        self.end()

    async def stop(self) -> None:
        self.end()
        await wait_shielded(self.ended)

    async def memory(self) -> int:
        return await self.client.child.memory()

    def set_busy(self) -> None:
        self.idle = False
        self._idle_changed.wake()
        self._pool.busy(self._slot)

    def set_idle(self) -> None:
        """From now on it may be evicted, and `suspend_after` runs."""
        if self.alive and not self.idle:
            self.idle = True
            self._pool.idle(self._slot, self.end)
            self._idle_changed.wake()

    async def _authenticate(self) -> None:
        """Only when asked to: a method may open a browser, or write the user's login."""
        method, built_in = self.provider.auth_method, self.profile.auth_methods
        if method is None or method in built_in:
            return
        offered = self.agent.usable_auth_methods
        if method not in offered:
            known = suggest(method, {**built_in, **dict.fromkeys(offered)})
            message = f"{self.provider.name} has no auth_method {quote(method)}. {known}"
            raise BridgeError("invalid_argument", message)
        await verbs.authenticate(self.client, method)

    @contextmanager
    def _explaining_timeout(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            name, timeouts = self.provider.name, self.provider.timeouts
            phase = self.client.last_method if self._running else "launch"
            tail = self.client.stderr_tail if self._running else ""
            raise BridgeError(
                "timeout",
                f"{name} did not start within {timeouts.start:g} s: it stalled at {phase}. Try "
                f"again, or raise Timeouts.start.{tail}",
                retryable=True,
                remedy="raise_timeout",
            ) from None

    async def _live(self) -> None:
        first, seconds = self.plan, self.provider.timeouts.call
        try:
            with self._scope:
                async with first.final(self._gateway) as self.plan:
                    await self._run(self.plan.launch, first.launch)
                    self._scope.deadline = anyio.current_time() + seconds
            if self._running and self._scope.cancelled_caught:
                self._complain(f"around_process took more than {seconds:g} s to exit")
        except Exception as error:
            self._error = error
            if self._running:  # nobody is waiting to be told
                said = self.client.secrets.mask(str(error))
                self._complain(f"Ending {self.provider.name} raised {type(error).__name__}: {said}")
        except anyio.get_cancelled_exc_class():
            self._error = stray_cancel()
        finally:
            try:
                with anyio.CancelScope(shield=True):
                    await self._held.aclose()
            finally:
                self._launched.set()
                self.ended.set()

    @asynccontextmanager
    async def _gateway(self, plan: Plan) -> AsyncIterator[Plan]:
        def publish(event: Event) -> None:
            self._owner.publish(event)  # A spare's owner changes.

        async with through_gateway(plan, publish, self.limits.message_bytes) as (led, monitor):
            self.monitor = monitor
            yield led

    async def _run(self, launch: Launch, planned: Launch) -> None:
        provider, resources, session_id = self.provider, self._resources, self._owner.session_id
        secrets = secrets_of(provider, planned, self.plan.direct or launch, launch)
        self._aliases = await run_sync(self.profile.routing.aliases, launch, self.plan.setup)
        async with AsyncExitStack() as stack:
            try:
                outermost = self.plan.confined.launch if self.plan.confined else launch
                spawning = spawn(outermost, resources.watchdog, self.plan.leftovers)
                child = await stack.enter_async_context(spawning)
            except OSError as error:
                raise not_found(provider, launch.command[0], str(error.strerror)) from None
            await anyio.lowlevel.checkpoint_if_cancelled()
            observer = self.profile.output()
            observer.started(launch, self.plan.setup)
            tasks = await stack.enter_async_context(anyio.create_task_group())
            self.client = Client(
                provider.name,
                child,
                tasks,
                limits=resources.limits,
                secrets=secrets,
                reader=self.profile.calls,
                login_hint=self.profile.login_hint,
                login_prompt=self.profile.login_prompt,
                tap=self._tap(secrets),
            )
            self.router = Router(
                self.client,
                observer,
                self._owner,
                resources.tasks,
                self._on_blocked_changed,
                self._is_outside,
            )
            is_held = self.plan.confined or self.plan.is_wrapped or is_exempt(provider)
            self.router.holds_writes = bool(is_held)
            self._running = True
            self.end_at(self._deadline)
            self._launched.set()
            purpose = f"session {session_id}" if session_id else "no session"
            logger.info("Started %s (pid %d) for %s.", provider.name, child.pid, purpose)
            tasks.start_soon(self._lend_slot_while_blocked)
            if self.monitor:  # The host has nothing else to do while the agent starts.
                tasks.start_soon(prices.load)
            if resources.suspend_after:
                tasks.start_soon(self._end_when_idle_for, resources.suspend_after)
            await self.client.run(self.router, provider.timeouts.stop)
            tasks.cancel_scope.cancel()
            logger.info("%s (pid %d) ended with %s.", provider.name, child.pid, child.exit_status)

    async def _is_outside(self, call: ToolCall) -> bool:
        """Whether the call names a path that the policy `read` does not cover."""

        def look() -> bool:
            plan, scope = self.plan, self.plan.scope
            if not scope:
                return True
            outside = [path for path in paths_named(call) if not scope.lets_read(path)]
            if not outside:
                return False
            further = readable_elsewhere(self.provider, plan.launch, plan.setup, scope)
            return not all(scope.lets_read(path, further) for path in outside)

        return await run_sync(look)

    def _tap(self, secrets: Secrets) -> Tap | None:
        trace = self._resources.trace
        return trace.tap(self._owner.session_id, secrets) if trace else None

    def _on_blocked_changed(self) -> None:
        """The process has begun, or ceased, to wait for its caller to answer or to read."""
        self._pool.reclaim(self._slot)
        self._blocked_changed.wake()

    async def _lend_slot_while_blocked(self) -> None:
        """The caller may be waiting for another session, which may be waiting for a slot."""
        while True:
            with anyio.move_on_after(_LEND_AFTER_SECONDS if self.router.blocked else None) as wait:
                await self._blocked_changed.wait()
            if wait.cancelled_caught and self.router.blocked:
                self._pool.lend(self._slot)

    async def _end_when_idle_for(self, seconds: float) -> None:
        while not self.dismissed:
            with anyio.move_on_after(seconds if self.idle else None) as wait:
                await self._idle_changed.wait()
            # A prompt may have come between the deadline and this task's turn to run.
            if wait.cancelled_caught and self.idle:
                self.end()

    def _complain(self, text: str) -> None:
        logger.error("%s", text)
        self._owner.publish(Notice(severity="error", text=text))
