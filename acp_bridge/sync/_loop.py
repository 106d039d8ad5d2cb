"""The thread that one bridge's event loop runs in, and the ways into and out of it."""

import asyncio
import atexit
import math
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar

import anyio
import anyio.to_thread

from acp_bridge._model.errors import BridgeError
from acp_bridge._session import scheduler
from acp_bridge._util.jobs import Job

T = TypeVar("T")

_called_back_by: ContextVar[tuple["Loop", ...]] = ContextVar("acp_bridge_loops", default=())


class Loop:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._closing = False
        # Orders every call before the stop. Re-entrant, because a signal handler may close.
        self._lock = threading.RLock()
        self._stop = asyncio.Event()
        self._ended = threading.Event()

    @property
    def closed(self) -> bool:
        return self._closing or os.getpid() != self._pid  # a fork has no copy of the thread

    def open(self, bridge: AbstractAsyncContextManager[Any]) -> None:
        """Enter `bridge` in a new thread, and stay inside it until `close`."""
        opened: Future[None] = Future()
        self._loop = asyncio.new_event_loop()
        # A daemon, because the interpreter waits for other threads before it runs `atexit`.
        self._thread = threading.Thread(
            target=self._run, args=(bridge, opened), name="acp-bridge", daemon=True
        )
        self._thread.start()
        try:
            opened.result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._closing:
                self._closing = True
                self._loop.call_soon_threadsafe(self._stop.set)
        # The loop may be waiting for a callback, so a callback cannot wait for the loop.
        if threading.current_thread() is not self._thread and self not in _called_back_by.get():
            self._ended.wait()  # unlike `join`, safe to interrupt before Python 3.13
            self._thread.join()

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the loop, with this thread's context. An interrupt cancels it."""
        if (thread := threading.current_thread()) is self._thread:
            message = "A blocking call from an async callback would stop the bridge. Use `def`."
            raise BridgeError("invalid_argument", message)
        outcome: Future[T] = Future()
        started: list[Job[None]] = []

        async def run() -> None:
            scheduler.thread.set(thread)
            try:
                outcome.set_result(await work())
            except Exception as error:
                outcome.set_exception(error)

        async def stop() -> None:
            for job in started:
                await job.stop()

        try:
            if not self.send(lambda: started.append(Job(run).start(self.tasks))):
                outcome.set_exception(closed())
            outcome.exception()  # waits
        except BaseException:
            with suppress(BridgeError):  # closing stops it too
                self.call(stop)
            raise
        return outcome.result()

    def send(self, function: Callable[[], object]) -> bool:
        """Have the loop call `function` soon. False if it is too late for that."""
        if self.closed:
            return False

        async def in_task() -> None:  # anyio works only inside a task
            function()

        context = copy_context()
        if sniffio := sys.modules.get("sniffio"):  # the caller's may tell anyio that this is trio
            context.run(sniffio.current_async_library_cvar.set, None)
        with self._lock:
            if not self._closing:
                context.run(asyncio.run_coroutine_threadsafe, in_task(), self._loop)
                return True
        return False

    async def in_thread(self, callback: Callable[..., T], *args: object) -> T:
        """Run the user's code off the loop. If cancelled, it is left to finish by itself."""

        def run() -> T:
            _called_back_by.set((*_called_back_by.get(), self))
            try:
                return callback(*args)
            except Exception:
                raise
            except BaseException as error:  # SystemExit would end the loop, and every session
                raise RuntimeError(f"A callback raised {type(error).__name__}.") from error

        return await anyio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=self._threads)

    def _run(self, bridge: AbstractAsyncContextManager[Any], opened: Future[None]) -> None:
        atexit.register(self.close)
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve(bridge, opened), context=Context())
        finally:
            atexit.unregister(self.close)
            self._ended.set()

    async def _serve(self, bridge: AbstractAsyncContextManager[Any], opened: Future[None]) -> None:
        # Callbacks wait for people, or for each other: any limit could deadlock them.
        self._threads = anyio.CapacityLimiter(math.inf)
        # Leaving the bridge ends the calls that are under way, and the group sees them answered.
        async with anyio.create_task_group() as self.tasks:
            try:
                await bridge.__aenter__()
            except Exception as error:
                opened.set_exception(error)
                await self._stop.wait()
                return
            opened.set_result(None)
            try:
                await self._stop.wait()
            finally:
                await bridge.__aexit__(None, None, None)


def closed() -> BridgeError:
    message = "The bridge is closed, or belongs to the process this one forked from. Make another."
    return BridgeError("session_closed", message)
