"""A child process that takes its whole tree with it when it ends."""

import errno
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

import anyio
from anyio.abc import ByteSendStream, Process

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Launch
from acp_bridge._transport.leftovers import Leftovers
from acp_bridge._transport.pipe import Pipe
from acp_bridge._transport.watchdog import MARKER_PREFIX, Watchdog
from acp_bridge._util.descriptors import limit_reached
from acp_bridge._util.threads import off_loop

if TYPE_CHECKING:
    from acp_bridge._transport.commands import Commands
    from acp_bridge._transport.tree import Trees

logger = logging.getLogger("acp_bridge")

T = TypeVar("T")


def process_clock() -> float:
    """Now, on the clock by which the system dates its processes."""
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.time()


class Child:
    def __init__(
        self,
        process: Process,
        stdin: ByteSendStream | None,
        marker: str,
        watchdog: Watchdog,
    ) -> None:
        """`stdin` is None if anyio has made the process's input."""
        stdin = stdin or process.stdin
        assert stdin and process.stdout and process.stderr
        self.stdin, self.stdout, self.stderr = stdin, process.stdout, process.stderr
        self.wait = process.wait
        self.pid = process.pid
        self.forced = False
        """Whether it outstayed its grace, so that its exit status is of our making."""
        self._process = process
        self._marker = marker
        self._watchdog = watchdog
        self._ended = False

    @property
    def running(self) -> bool:
        """Asks the system, since the event loop hears of an exit a little later."""
        if self._process.returncode is not None:
            return False
        try:
            return not hasattr(os, "waitid") or not os.waitid(
                os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
            )
        except ChildProcessError:
            return False

    @property
    def exit_status(self) -> str:
        code = self._process.returncode
        if code is not None and code < 0:
            with suppress(ValueError):
                return f"signal {signal.Signals(-code).name}"
        return f"exit status {code}"

    async def end(self, grace: float = 0, ask: Callable[[], None] | None = None) -> None:
        """Ask the process to leave, give it `grace` seconds, then end all that remains."""
        if self._ended:
            return
        with anyio.CancelScope(shield=True):
            trees = None
            with suppress(OSError):  # tried again below, once its input is closed
                trees = await self._trees()
            try:
                if ask:
                    ask()
                with anyio.move_on_after(grace):
                    await self.wait()
            finally:
                self.forced = self.running
                try:
                    await self._in_thread((trees or await self._trees()).end)
                except OSError as error:
                    await self._end_unseen(error)
            self._ended = True

    async def find_commands(
        self, since: float, texts: Sequence[str], servers: Sequence[Sequence[str]]
    ) -> "Commands":
        """What it has started since that `process_clock()`. See `Commands` for the rest."""
        others = [*self._watchdog.roots.values()]

        def find() -> "Commands":
            from acp_bridge._transport.commands import Commands

            commands = Commands(self._marker, self.pid, others, since, texts, servers)
            commands.find()
            return commands

        return await self._in_thread(find)

    async def end_commands(self, commands: "Commands") -> None:
        with anyio.CancelScope(shield=True):
            await self._in_thread(commands.end)

    def end_at(self, deadline: float) -> None:
        """Have the watchdog end the tree at that `time.monotonic()`, unless it is put off."""
        self._watchdog.end_at(self._marker, deadline)

    async def memory(self) -> int:
        """The resident bytes of the whole tree."""
        return await self._in_thread((await self._trees()).memory)

    async def _end_unseen(self, error: OSError) -> None:
        """Finding the tree takes a free descriptor. A signal does not, nor does the watchdog."""
        logger.warning("The watchdog is left to end what pid %d started: %s", self.pid, error)
        self._watchdog.take_over(self._marker)
        if self.running:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL) if os.name == "posix" else self._process.kill()
        await self.wait()

    async def _trees(self) -> "Trees":
        # Read on the loop: under trio, asking for the return code is not safe in a thread.
        reaped, others = self._process.returncode is not None, [*self._watchdog.roots.values()]

        def find() -> "Trees":
            import psutil  # slow to import, and not needed until a process ends

            from acp_bridge._transport.tree import Trees

            reused = reaped and psutil.pid_exists(self.pid)  # by a stranger
            trees = Trees({self._marker: 0 if reused else self.pid}, others)
            trees.find()  # now, while the root still links its descendants
            return trees

        return await self._in_thread(find)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await off_loop(work, self._watchdog.threads)


@asynccontextmanager
async def spawn(
    launch: Launch, watchdog: Watchdog, leftovers: Leftovers | None = None
) -> AsyncIterator[Child]:
    """Start a process, with no shell. It and its descendants are gone when the block ends.

    Raises `limit_exceeded` if the system has no room for it, and OSError if the command is bad.
    """
    # Passing on our own markers keeps a nested bridge's children in the outer one's tree.
    inherited = {name: "1" for name in os.environ if name.startswith(MARKER_PREFIX)}
    async with watchdog.guard(leftovers) as marker, AsyncExitStack() as own_end:
        with anyio.CancelScope(shield=True), _naming_limits(), ExitStack() as childs_end:
            its_stdin, stdin = _input_pipe(childs_end, own_end)
            process = await anyio.open_process(
                launch.command,
                stdin=its_stdin,
                cwd=launch.cwd,
                env={**launch.env, **inherited, marker: "1"},
                start_new_session=True,
            )
        watchdog.track(marker, process.pid)
        child = Child(process, stdin, marker, watchdog)
        try:
            yield child
        finally:
            with anyio.CancelScope(shield=True):
                try:
                    await child.end()
                finally:
                    await process.aclose()


def _input_pipe(childs_end: ExitStack, own_end: AsyncExitStack) -> tuple[int, Pipe | None]:
    """What the child is given, and our end unless anyio is left to make it."""
    if os.name != "posix":
        return subprocess.PIPE, None
    reading, writing = os.pipe()
    childs_end.callback(os.close, reading)
    return reading, own_end.push_async_exit(Pipe(writing))


@contextmanager
def _naming_limits() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if limit := limit_reached(error):
            raise limit from None
        if error.errno in (errno.EAGAIN, errno.ENOMEM):
            message = (
                f"The system has no room for another process: {error.strerror}. "
                "Check free memory and `ulimit -u`, or set max_live lower."
            )
            raise BridgeError("limit_exceeded", message, retryable=True) from None
        raise
