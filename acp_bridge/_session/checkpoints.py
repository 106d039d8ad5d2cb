"""A session's checkpoints: when they are taken, and keeping a restore in step with its rewind.

The work is done in a thread by `_checkpoints`, which is imported only for a session that has them.
"""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import anyio
from anyio.to_thread import run_sync

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.types import Result
from acp_bridge._runner.host import Host
from acp_bridge._runner.session import AgentSession
from acp_bridge._session.record import Record
from acp_bridge._store.errors import LiveElsewhere
from acp_bridge._store.sql import SqlStore
from acp_bridge._util.threads import off_loop
from acp_bridge.entries import Rewound
from acp_bridge.events import Notice

if TYPE_CHECKING:
    from acp_bridge._checkpoints.keeper import Keeper

logger = logging.getLogger("acp_bridge")

T = TypeVar("T")


class Checkpoints:
    """Apart from `diff`, its methods are for the holder of the session's lease."""

    def __init__(self, host: Host, store: SqlStore, record: Record) -> None:
        self._host, self._store, self._record = host, store, record

    async def before_turn(self, agent: AgentSession) -> None:
        """A failure keeps the prompt from being sent, since the caller counts on going back."""
        await self.settle()
        for text in await self._run(lambda keeper: keeper.begin_turn(self._not_ours(agent))):
            agent.warn(text)

    async def after_turn(
        self, agent: AgentSession, result: Result, emit: Callable[[Notice], None]
    ) -> Result:
        """The result with its changes. The turn has run, so a failure is only a notice."""
        changes, skipped = result.changes, self._not_ours(agent)
        try:
            with anyio.CancelScope(shield=True):
                changes, texts = await self._run(lambda k: k.end_turn(result.turn_id, skipped))
            notices = [Notice(severity="warning", text=text) for text in texts]
        except BridgeError as error:
            text = f"This turn's changes are not known, and cannot be put back. {error}"
            notices = [Notice(severity="error", text=text)]
        for notice in notices:
            emit(notice)
        fields = {"changes": changes, "notices": (*result.notices, *notices)}
        return result.model_copy(update=fields)

    async def diff(self, turn_id: str) -> str:
        self._check_enabled()
        await self._record.flush()
        if not await self._store.has_past_turn(self._record.id, turn_id):
            message = (
                f"The session's history has no turn {quote(turn_id)}. Give an id that it lists."
            )
            raise BridgeError("invalid_argument", message)
        return await self._run(lambda keeper: keeper.diff(turn_id))

    async def check_restore(self, undone: Sequence[str], *, force: bool) -> None:
        """Raise if `restore` would now be refused."""
        self._check_enabled()
        if undone:
            await self._run(lambda keeper: keeper.check_restore(undone, force))

    async def restore(self, rewound: Rewound, *, force: bool) -> Rewound:
        """Put back what its turns changed. `settle` must follow, whether or not this raises."""
        done = await self._run(lambda keeper: keeper.restore(rewound.undone, force))
        return rewound.model_copy(update=done._asdict())

    async def settle(self) -> None:
        """End a restore that is under way: undo it, unless its turns have left the history."""
        turn_id = await self._restoring()
        if turn_id:
            is_committed = not await self._store.has_past_turn(self._record.id, turn_id)
            await self._run(lambda keeper: keeper.settle(keep=is_committed))

    async def settle_unless_live(self) -> None:
        """For a session that is being opened, whose last host may have died during a rewind."""
        try:
            if await self._restoring():
                async with self._record.lease():
                    await self.settle()
        except LiveElsewhere:
            return  # Its holder is rewinding now, or settles it before the next turn.
        except BridgeError as error:
            logger.warning("Session %s's next turn will see to this: %s", self._record.id, error)

    async def inherit(self, source_id: str) -> None:
        """A fork gets the checkpoints of the turns that it has."""
        if self._record.snapshot.checkpoints:
            turn_ids = [row.id for row in await self._record.history_rows()]
            await self._run(lambda keeper: keeper.inherit(source_id, turn_ids))

    async def _restoring(self) -> str | None:
        if not self._record.snapshot.checkpoints:
            return None
        return await self._run(lambda keeper: keeper.restoring())

    def _check_enabled(self) -> None:
        if not self._record.snapshot.checkpoints:
            message = "This session has no checkpoints. Create one that has, to keep its changes."
            raise BridgeError("unsupported", message)

    def _not_ours(self, agent: AgentSession) -> list[Path]:
        """The bridge's files and the agent's may lie in the folder, and must never be put back."""
        env, names = agent.process.plan.launch.env, ("HOME", agent.profile.home_variable)
        homes = [os.path.expanduser("~"), *(env[name] for name in names if name and env.get(name))]
        return [*self._host.hidden, *(Path(self._record.snapshot.cwd, home) for home in homes)]

    async def _run(self, work: Callable[["Keeper"], T]) -> T:
        return await _with_keeper(self._host, self._record.id, self._record.snapshot.cwd, work)


async def forget_checkpoints(host: Host, session_id: str, *, purge: bool) -> None:
    """For a session that is deleted. What its restores overwrote stays, unless it is purged."""
    try:
        if await run_sync(os.path.exists, host.checkpoints):
            await _with_keeper(host, session_id, ".", lambda keeper: keeper.forget(purge))
    except BridgeError as error:
        logger.warning("The checkpoints of session %s stay until pruned: %s", session_id, error)


async def _with_keeper(host: Host, session_id: str, cwd: str, work: Callable[["Keeper"], T]) -> T:
    def run() -> T:
        from acp_bridge._checkpoints.keeper import open_keeper

        with open_keeper(host.checkpoints, host.limits, session_id, cwd) as keeper:
            return work(keeper)

    return await off_loop(run)
