"""Making an earlier turn a session's last.

One transaction removes the later turns and points the record at the earlier conversation. Files are
put back before it, under a journal that undoes them unless the transaction has been committed.
"""

import logging
from collections.abc import Sequence

import anyio

from acp_bridge._model import point as points
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.snapshot import Snapshot
from acp_bridge._session.history import point_before
from acp_bridge._session.log.lines import to_line
from acp_bridge._session.record import Record
from acp_bridge._session.state import OpenSession
from acp_bridge._store.rows import HistoryRow
from acp_bridge._util.json import encode
from acp_bridge.entries import Rewound

logger = logging.getLogger("acp_bridge")


async def rewind(session: OpenSession, turn_id: str | None, files: bool, force: bool) -> Rewound:
    record, checkpoints = session.record, session.checkpoints
    async with session.log.writing():
        await session.turns.end_lost()
        await checkpoints.settle()
        undone = await record.history_rows(after=turn_id)
        rewound = Rewound(turn_id=turn_id, undone=tuple(row.id for row in undone))
        if files:
            await checkpoints.check_restore(rewound.undone, force=force)
        if not undone:
            return rewound
        snapshot_before(record, undone, to_start=turn_id is None)  # It may be refused.
        # The agent's commands must not write during a restore, and it has more than will remain.
        await session.runtime.stop()
        snapshot = snapshot_before(record, undone, to_start=turn_id is None)
        with anyio.CancelScope(shield=True):
            try:
                if files:
                    rewound = await checkpoints.restore(rewound, force=force)
                await record.undo_turns(undone[0], snapshot)
            finally:
                await checkpoints.try_to_settle()
            await _log(session, rewound)
    return rewound


def snapshot_before(record: Record, undone: Sequence[HistoryRow], *, to_start: bool) -> Snapshot:
    """The record without these turns, which are its last."""
    point = point_before(undone[0])
    if to_start:
        return points.at_start(record.snapshot, record.provider, point)
    return points.gone_back(record.snapshot, record.provider, point, undone[0].first_message)


async def _log(session: OpenSession, rewound: Rewound) -> None:
    """The rewind has happened, so a failure here is not the caller's error."""
    session.log.add([to_line(None, encode(rewound))])
    try:
        await session.log.save().wait()
    except BridgeError as error:
        logger.error("The rewind of session %s is not in its log: %s", session.record.id, error)
