"""One provider process's life, from `around_process` to the last of its descendants."""

import logging
import math
from contextlib import AsyncExitStack

import anyio

from acp_bridge._acp.client import Client
from acp_bridge._providers.launch import Plan, not_found, secrets_of
from acp_bridge._providers.provider import quirks_of
from acp_bridge._session.alarm import Alarm
from acp_bridge._session.host import Host
from acp_bridge._session.jobs import stray_cancel, wait_out
from acp_bridge._session.questions import Answerer
from acp_bridge._session.queue import Backlog
from acp_bridge._session.router import Router
from acp_bridge._transport.process import spawn
from acp_bridge._types import Launch
from acp_bridge.events import Notice

logger = logging.getLogger("acp_bridge")


class Process:
    """Lives in a task of its own, so that it outlasts the call that started it."""

    client: Client
    router: Router
    plan: Plan
    """What was launched in the end."""

    def __init__(
        self, host: Host, plan: Plan, held: AsyncExitStack, backlog: Backlog, answerer: Answerer
    ) -> None:
        """`held` is what must stay taken until the process has gone: its slot and the lease."""
        self.ended = anyio.Event()
        self.alarm = Alarm()
        self._host = host
        self._plan = plan
        self._backlog = backlog
        self._answerer = answerer
        self._scope = anyio.CancelScope(shield=True)
        self._launched = anyio.Event()
        self._running = False
        self._error: Exception | None = None
        self._suspend_at = math.inf
        host.tasks.start_soon(self._live, held)

    @property
    def alive(self) -> bool:
        return self._running and self.client.open

    async def launched(self) -> None:
        await self._launched.wait()
        if not self._running:
            raise self._error or RuntimeError("around_process hid the failure of a launch.")

    def end(self) -> None:
        """Begin to end the process. It is no longer alive from this moment."""
        if not self.ended.is_set():
            self._host.slots.leaving(self)
            if self._running:
                self.client.end()
            else:
                self._scope.cancel()

    async def stop(self) -> None:
        self.end()
        await wait_out(self.ended)

    def set_busy(self, busy: bool) -> None:
        self._suspend_at = math.inf
        if busy:
            self._host.slots.busy(self)
        elif self.alive:
            self._host.slots.idle(self)
            if seconds := self._host.suspend_after:
                self._suspend_at = anyio.current_time() + seconds
                self.alarm.ring_by(self._suspend_at)

    async def _live(self, held: AsyncExitStack) -> None:
        provider = self._plan.provider
        try:
            with self._scope:
                async with self._plan.final() as self.plan:
                    await self._run(self.plan.launch)
                    self._scope.deadline = anyio.current_time() + provider.timeouts.call
            if self._running and self._scope.cancelled_caught:
                self._complain(
                    f"around_process took more than {provider.timeouts.call:g} s to exit"
                )
        except Exception as error:
            self._error = error
            if self._running:  # nobody is waiting to be told
                said = self.client.secrets.mask(str(error))
                self._complain(f"Ending {provider.name} raised {type(error).__name__}: {said}")
        except anyio.get_cancelled_exc_class():
            self._error = stray_cancel()
        finally:
            self._host.slots.gone(self)
            with anyio.CancelScope(shield=True):
                await held.aclose()
            self._launched.set()
            self.ended.set()

    async def _run(self, launch: Launch) -> None:
        provider, host, session_id = self._plan.provider, self._host, self._answerer.session_id
        quirks, secrets = quirks_of(provider), secrets_of(provider, self._plan.launch, launch)
        async with AsyncExitStack() as stack:
            try:
                child = await stack.enter_async_context(spawn(launch, host.watchdog))
            except OSError as error:
                raise not_found(provider, launch.command[0], str(error.strerror)) from None
            await anyio.lowlevel.checkpoint_if_cancelled()
            self.client = Client(
                provider.name,
                child,
                limits=host.limits,
                secrets=secrets,
                login_hint=quirks.login_hint,
                login_prompt=quirks.login_prompt,
                tap=host.trace.tap(session_id, secrets) if host.trace else None,
            )
            observer = quirks.observer()
            observer.started(launch, self.plan.setup)
            self.router = self.client.listener = Router(
                self.client, observer, self._backlog, self._answerer, host.tasks
            )
            self._running = True
            self._launched.set()
            logger.info("Started %s (pid %d) for session %s.", provider.name, child.pid, session_id)
            async with anyio.create_task_group() as timer:
                timer.start_soon(self.alarm.run, self._on_alarm)
                await self.client.run(provider.timeouts.stop)
                timer.cancel_scope.cancel()
            logger.info("%s (pid %d) ended with %s.", provider.name, child.pid, child.exit_status)

    def _on_alarm(self) -> None:
        if self.router.turn:
            self.router.turn.changed.wake()
        if self._suspend_at <= anyio.current_time():
            self.end()
        else:
            self.alarm.ring_by(self._suspend_at)

    def _complain(self, text: str) -> None:
        logger.error("%s", text)
        self._backlog.put(Notice(severity="error", text=text))
