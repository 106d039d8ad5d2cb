"""What OpenCode means by its output."""

import json
import logging
import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from anyio.to_thread import run_sync

from acp_bridge._model.content import Block
from acp_bridge._model.traits import CommandKind
from acp_bridge._model.types import ModelUse
from acp_bridge._model.usage import by_model, counted
from acp_bridge._model.values import dig
from acp_bridge._providers.observer import Ask, Interpreted, TraitObserver
from acp_bridge._providers.opencode.settings import data_directory
from acp_bridge.events import Event, Text, ToolCall

logger = logging.getLogger("acp_bridge")
_STOP_REASONS = {"length": "max_tokens", "content-filter": "refusal"}
_REPLIES = """
    SELECT data, session_id = :id FROM message WHERE time_created >= :since
    AND session_id IN (SELECT id FROM session WHERE :id IN (id, parent_id)) ORDER BY id
"""
_MESSAGE = "SELECT data FROM message WHERE id = :id"


class OpenCodeObserver(TraitObserver):
    """Reads from its database what it leaves out on the wire.

    Its reply counts the turn's last request alone, and a compaction's summary streams just as an
    answer does.
    """

    evidence = "reported"
    has_title = False
    """The lasting observer's."""
    _began = 0
    _uses: Sequence[ModelUse] = ()
    _is_summary: Mapping[str, bool] = {}
    """For each of the turn's messages, by its id."""

    def begin(self, blocks: Sequence[Block], command: CommandKind) -> None:
        super().begin(blocks, command)
        self._began = int(time.time() * 1000)
        if command != "local":  # 1.19 asks for a title in the first turn, and counts it nowhere.
            self.leaves_out_requests = not (self.lasting.has_title or self.lasting.continued)
            self.lasting.has_title = True

    def interpret(self, event: Event) -> Interpreted:
        if self is self.lasting:
            return event
        message_id = event.message_id if type(event) is Text else None
        if self.postponed or (message_id and message_id not in self._is_summary):
            self.postponed.append(event)
            return None
        if type(event) is Text and message_id and self._is_summary[message_id]:
            return self._add_to_summary(event)
        interpreted = super().interpret(event)
        if not self._summary or interpreted is None:
            return interpreted
        following = interpreted if isinstance(interpreted, list) else [interpreted]
        return [*self._end_summary(), *following]

    async def look_up(self) -> None:
        ids = {e.message_id for e in self.postponed if type(e) is Text and e.message_id}
        found = {id_: await run_sync(self._read_is_summary, id_) for id_ in ids}
        self._is_summary = {**self._is_summary, **found}

    async def conclude(self, reply: Any, chosen: str | None, ask: Ask) -> Sequence[Event] | None:
        try:
            self._uses = by_model(await run_sync(self._read_uses))
        except (sqlite3.Error, ValueError) as error:
            logger.debug("Cannot read opencode's token counts: %s", error)
        for use in self._uses:
            if use.role == "main":
                self.saw_model(use.model)
        return await super().conclude(reply, chosen, ask)

    def uses(self, reply: Any, model: str | None) -> list[ModelUse]:
        return list(self._uses) or super().uses(reply, model)

    def _database(self) -> closing[sqlite3.Connection]:
        path = data_directory(self.lasting.launch.env).absolute() / "opencode.db"
        return closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True))

    def _read_is_summary(self, message_id: str) -> bool:
        try:
            with self._database() as database:
                row = database.execute(_MESSAGE, {"id": message_id}).fetchone()
            return bool(row and dig(json.loads(row[0]), "summary"))
        except (sqlite3.Error, ValueError) as error:
            logger.debug("Cannot tell whether a message of opencode's is a summary: %s", error)
            return False

    def _read_uses(self) -> list[ModelUse]:
        with self._database() as database:
            rows = database.execute(_REPLIES, {"id": self.lasting.session_id, "since": self._began})
            messages = [(json.loads(data), is_own) for data, is_own in rows]
        endings = [dig(message, "finish") for message, is_own in messages if is_own]
        self.stop_reason = _STOP_REASONS.get(str(endings[-1])) if endings else None
        return [_use(*each) for each in messages if dig(each[0], "tokens", "output")]

    def calls_server(self, call: ToolCall, server: str) -> bool:
        # It asks for an MCP tool by name, and with no input. Whenever a request's title is the
        # model's own words, they are taken from its input.
        is_named = call.tool_kind == "other" and call.raw_input == {}
        return is_named and call.title.startswith(f"{server}_")


def _use(message: dict[str, Any], is_own: bool) -> ModelUse:
    tokens = message["tokens"]
    return ModelUse(
        model=f"{message.get('providerID')}/{message.get('modelID')}",
        role="compaction" if message.get("summary") else "main" if is_own else "subagent",
        usage=counted(
            input_tokens=tokens.get("input"),
            cached_read_tokens=dig(tokens, "cache", "read"),
            cached_write_tokens=dig(tokens, "cache", "write"),
            output_tokens=tokens.get("output"),
            thought_tokens=tokens.get("reasoning"),
        ),
    )
