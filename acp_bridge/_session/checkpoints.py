"""A session's checkpoints: when they are taken, and keeping a restore in step with its rewind.

The work is done in a thread by `_checkpoints`, which is imported only for a session that has them.
"""

import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import anyio
from anyio.to_thread import run_sync

from acp_bridge._model.content import as_text
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.point import Point
from acp_bridge._model.types import Result
from acp_bridge._model.values import Value
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.environment import environment
from acp_bridge._runner.host import Host
from acp_bridge._runner.session import AgentSession
from acp_bridge._session.history import EntryWriter
from acp_bridge._session.prompt import Prompt
from acp_bridge._session.record import Record
from acp_bridge._store.errors import LiveElsewhere
from acp_bridge._store.sql import SqlStore
from acp_bridge._util.threads import off_loop
from acp_bridge.entries import Failure, Rewound
from acp_bridge.events import Notice

if TYPE_CHECKING:
    from acp_bridge._checkpoints.keeper import Keeper

logger = logging.getLogger("acp_bridge")

T = TypeVar("T")

_LOST = "The host that had this turn stopped before the turn ended."


class _OpenTurn(Value):
    """What the history is to have of a running turn, if its host dies."""

    id: str
    after: str | None
    """The turn that was the last before it."""
    entry: bytes
    point: str


class Checkpoints:
    """Apart from `diff`, its methods are for the holder of the session's lease.

    Args:
        end_lost: Gives the submitted turns of a host that has died their outcome.
        warn: Tells the session's user.
    """

    def __init__(
        self,
        host: Host,
        store: SqlStore,
        record: Record,
        end_lost: Callable[[], Awaitable[object]],
        warn: Callable[[str], None],
    ) -> None:
        self._host, self._store, self._record = host, store, record
        self._end_lost, self._warn = end_lost, warn
        self._is_in_turn = False

    async def before_turn(self, agent: AgentSession, prompt: Prompt, point: Point) -> None:
        """A failure keeps the prompt from being sent, since the caller counts on going back."""
        record = self._record
        text = as_text(prompt.blocks) if record.snapshot.keep_transcript else None
        entries = EntryWriter(text, datetime.now(UTC), agent.secrets, 0)
        lost = Failure(kind="turn_lost", message=_LOST, prompt_sent=True)
        pending = _OpenTurn(
            id=prompt.id,
            after=await self._store.last_turn_id(record.id),
            entry=entries.of(None, lost, in_transcript=False),
            point=point.model_dump_json(),
        ).model_dump_json()
        self._is_in_turn, skipped = True, self._not_ours(agent)
        for notice in await self._run(lambda keeper: keeper.begin_turn(skipped, pending)):
            agent.warn(notice)

    async def close_turn(self) -> None:
        """Once the turn is saved, or will not be sent."""
        if self._is_in_turn:
            self._is_in_turn = False
            try:
                with anyio.CancelScope(shield=True):
                    await self._run(lambda keeper: keeper.close_turn())
            except BridgeError as error:
                logger.warning("A checkpoint of %s is left open: %s", self._record.id, error)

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
        await self._record.history_row(turn_id)  # It raises if there is no such turn.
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
        """Finish what a host has left undone: a restore, or a turn that it died in.

        Call it while no turn is running here. It takes the lease if there is anything to do.
        """
        if any(await self._unfinished()):
            async with self._record.lease():
                await self._settle(*await self._unfinished())

    async def _settle(self, restored_turn: str | None, pending: str | None) -> None:
        if restored_turn:  # The restore stands if its turns have left the history.
            is_committed = not await self._store.has_past_turn(self._record.id, restored_turn)
            if warning := await self._run(lambda keeper: keeper.settle(keep=is_committed)):
                self._warn(warning)
        if pending:
            await self._keep_lost_turn(_OpenTurn.model_validate_json(pending))
            await self._run(lambda keeper: keeper.close_turn())

    async def try_to_settle(self) -> None:
        """For a caller that has no use for the error. The next turn settles it otherwise."""
        try:
            await self.settle()
        except LiveElsewhere:
            return  # What looks unfinished is under way there.
        except BridgeError as error:
            logger.warning("Session %s's next turn will see to this: %s", self._record.id, error)

    async def inherit(self, source_id: str) -> None:
        """A fork gets the checkpoints of the turns that it has."""
        if self._record.snapshot.checkpoints:
            turn_ids = [row.id for row in await self._record.history_rows()]
            await self._run(lambda keeper: keeper.inherit(source_id, turn_ids))

    async def _unfinished(self) -> tuple[str | None, str | None]:
        if not self._record.snapshot.checkpoints:
            return None, None
        return await self._run(lambda keeper: keeper.unfinished())

    async def _keep_lost_turn(self, turn: _OpenTurn) -> None:
        """Put it in the history with what has changed since it began, so that it can be undone."""
        record = self._record
        await self._end_lost()
        await record.flush()
        has_gone_on = await self._store.last_turn_id(record.id) not in (turn.after, turn.id)
        if has_gone_on or not record.held:
            return
        await self._store.add_lost_turn(record.held, turn.id, turn.entry, turn.point)
        skipped = self._not_ours(None)
        try:
            await self._run(lambda keeper: keeper.end_turn(turn.id, skipped, is_late=True))
        except BridgeError as error:
            self._warn(f"The changes of the turn that was lost are not known. {error}")

    def _check_enabled(self) -> None:
        if not self._record.snapshot.checkpoints:
            message = "This session has no checkpoints. Create one that has, to keep its changes."
            raise BridgeError("unsupported", message)

    def _not_ours(self, agent: AgentSession | None) -> list[Path]:
        """The bridge's files and the agent's may lie in the folder, and must never be put back."""
        provider = self._record.provider
        env = agent.process.plan.launch.env if agent else environment(provider)
        names = ("HOME", profile_of(provider).home_variable)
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

    if os.name != "posix":  # Nothing there opens a path without following links.
        raise BridgeError("unsupported", "Checkpoints need Linux or macOS. Go without them.")
    return await off_loop(run)
