"""The tasks that jobs run in."""

import math
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import TYPE_CHECKING, Any

import anyio
from anyio.abc import TaskGroup

from acp_bridge._util.waiting import Signal

if TYPE_CHECKING:
    from acp_bridge._util.jobs import Job

_retired: ContextVar[bool] = ContextVar("acp_bridge_retired")


class Workers:
    """Keeps a finished job's task for the next: starting one slows an empty turn by a fifth."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._idle: Worker | None = None
        self._closed = False

    def run(self, job: "Job[Any]") -> "Worker":
        worker, self._idle = self._idle, None
        return worker if worker and worker.take(job) else Worker(self._tasks, job, self._keep)

    def close(self) -> None:
        """Until this is called, the task group cannot end."""
        worker, self._idle, self._closed = self._idle, None, True
        if worker:
            worker.scope.cancel()

    def _keep(self, worker: "Worker") -> bool:
        if self._closed or self._idle:
            return False
        self._idle = worker
        return True


class Worker:
    """A task that runs a job, and waits for another if that left no trace and `keep` agrees."""

    def __init__(
        self, tasks: TaskGroup, job: "Job[Any]", keep: Callable[["Worker"], bool] = lambda _: False
    ) -> None:
        # Shielded, so that a cancelled host still ends its sessions in good order.
        self.scope = anyio.CancelScope(shield=True)
        self._job: Job[Any] | None = job
        self._keep = keep
        self._given: Signal | None = None
        tasks.create_task(self._run(), name="acp_bridge job", context=Context())

    def take(self, job: "Job[Any]") -> bool:
        """False if the task has ended, as it does at asyncio's `Task.cancel`."""
        if self._given:
            self._job = job
            self._given.wake()
        return bool(self._given)

    async def _run(self) -> None:
        error = None
        try:
            with self.scope:
                while self._job and await self._work_on(self._job) and self._keep(self):
                    self._given = self._given or Signal()
                    await self._given.wait()
        except Exception as failure:
            if not self._job:  # so it is not the work's
                raise
            error = failure
        except anyio.get_cancelled_exc_class():
            error = stray_cancel()  # the task group would take it for its own cancellation
        finally:
            self._given = None
            if self._job:
                self._job.end(error=error)

    async def _work_on(self, job: "Job[Any]") -> bool:
        """Whether the task is as it was before."""
        # A task cannot change its context, so it takes on the values of the job's.
        tokens = [var.set(value) for var, value in job.context.items() if var is not _retired]
        outcome = await job.work()
        self._job = None
        job.end(outcome)
        for token in tokens:
            token.var.reset(token)
        left_set = len(copy_context())
        return not (left_set or self.scope.cancel_called or self.scope.deadline < math.inf)


def retire_worker() -> None:
    """Have this task end with its job. Call it before a callback, which may keep the task."""
    _retired.set(True)


def stray_cancel() -> RuntimeError:
    return RuntimeError("A callback raised CancelledError, as awaiting a cancelled future does.")
