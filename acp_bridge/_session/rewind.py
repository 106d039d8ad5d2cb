"""Making an earlier turn a session's last.

One transaction removes the later turns and points the record at the earlier conversation. Files are
put back before it, under a journal that undoes them unless the transaction has been committed.
"""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime

import anyio

from acp_bridge._model import point as points
from acp_bridge._model import snapshot as steps
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._runner.erase import is_in_home
from acp_bridge._session.history import point_from
from acp_bridge._session.log.lines import to_line
from acp_bridge._session.read_only import check_writes
from acp_bridge._session.state import OpenSession
from acp_bridge._store.rows import HistoryRow
from acp_bridge._util.json import encode
from acp_bridge.entries import Rewound

logger = logging.getLogger("acp_bridge")


async def rewind(session: OpenSession, turn_id: str | None, files: bool, force: bool) -> Rewound:
    record, checkpoints = session.record, session.checkpoints
    if files:  # The caller's own server may allow more than this one.
        check_writes("files")
    async with session.log.writing():
        await session.turns.end_lost()
        await checkpoints.settle()
        undone = await record.history_rows(after=turn_id)
        rewound = Rewound(turn_id=turn_id, undone=tuple(row.id for row in undone))
        if files:
            await checkpoints.check_restore(rewound.undone, force=force)
        if not await snapshot_at(session, turn_id, undone):  # It may also be refused.
            return rewound
        # The process knows the undone turns, and its commands must not write during a restore.
        await session.runtime.stop()
        snapshot = await snapshot_at(session, turn_id, undone) or record.snapshot
        if undone:
            snapshot = steps.used(snapshot, datetime.now(UTC))
        with anyio.CancelScope(shield=True):
            try:
                if files and undone:
                    rewound = await checkpoints.restore(rewound, force=force)
                await record.undo_turns(undone[0] if undone else None, snapshot)
            finally:
                await checkpoints.try_to_settle()
            if undone:
                await _log(session, rewound)
    return rewound


async def snapshot_at(
    session: OpenSession, turn_id: str | None, later: Sequence[HistoryRow]
) -> Snapshot | None:
    """The record at that turn's end, or at the start. None if the session is there already."""
    record, snapshot = session.record, session.record.snapshot
    point = point_from(later[0].point) if later else None
    if later and later[0].first_message == 0:  # The prompt that gave the title is among them.
        snapshot = steps.changed(snapshot, title=None)
    if turn_id is None:
        return points.at_start(snapshot, record.provider, point) if later else None
    turn = await record.history_row(turn_id)
    point = point or point_from(turn.end_point)
    if not later:
        # A host that died may have left the agent a turn which the history lacks.
        is_same = point and point.provider_session_id == snapshot.provider_session_id
        if session.runtime.live or not (point and point.mark and is_same):
            return None
    earlier = points.gone_back(snapshot, record.provider, point, turn.end_message)
    source, has_transcript = earlier.provider_session_id, turn.end_message > earlier.history_start
    # An older conversation may have been purged since, and nothing could then make up for it.
    is_at_risk = source != snapshot.provider_session_id and not has_transcript
    if source and is_at_risk and not await is_in_home(record.provider, snapshot.cwd, source):
        return points.gone_back(snapshot, record.provider, None, turn.end_message)
    return earlier


async def _log(session: OpenSession, rewound: Rewound) -> None:
    """The rewind has happened, so a failure here is not the caller's error."""
    session.log.add([to_line(None, encode(rewound))])
    try:
        await session.log.save().wait()
    except BridgeError as error:
        logger.error("The rewind of session %s is not in its log: %s", session.record.id, error)
