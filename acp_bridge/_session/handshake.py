"""From a process that has just started to one that holds the session's conversation."""

import logging
from collections.abc import Sequence
from typing import Any

from anyio.to_thread import run_sync

from acp_bridge._acp.agent import Agent, greeting
from acp_bridge._acp.failures import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    session_is_gone,
)
from acp_bridge._errors import BridgeError, quote, suggest
from acp_bridge._providers.launch import mcp_entry
from acp_bridge._providers.provider import Provider
from acp_bridge._providers.quirks import merged
from acp_bridge._session.connection import Connection
from acp_bridge._session.history import conversation_lost
from acp_bridge._session.planner import Planner
from acp_bridge._session.process import Process
from acp_bridge._session.replay import Replay
from acp_bridge._store.record import Conversation
from acp_bridge._store.tables import Stored
from acp_bridge._types import Message
from acp_bridge._values import dig
from acp_bridge.events import Notice

logger = logging.getLogger("acp_bridge")

_LOST_CODES = (INVALID_PARAMS, INTERNAL_ERROR)  # what providers answer besides the proper -32002
_REPLAY_BEGUN_SECONDS = 0.05
_REPLAY_OVERDUE_SECONDS = 0.5


class Handshake:
    def __init__(
        self,
        process: Process,
        provider: Provider,
        planner: Planner,
        stored: Stored,
        has_transcript: bool,
        fork_point: Sequence[Message],
    ) -> None:
        """`fork_point`, unless empty, is a transcript that a fork must be shown to end with."""
        self.phase = "launch"
        """What is being waited for, to name in a timeout."""
        self._process = process
        self._provider = provider
        self._planner = planner
        self._quirks = planner.quirks
        self._stored = stored
        self._record = stored.record
        self._has_transcript = has_transcript
        self._fork_point = fork_point
        self._notices: list[Notice] = []

    async def run(self, *, elicitation: bool) -> Connection:
        await self._process.launched()
        provider, record, router = self._provider, self._record, self._process.router
        reply = await self._call("initialize", greeting(elicitation=elicitation))
        agent = self._agent = Agent.from_reply(provider.name, reply)
        await self._authenticate()

        fields: dict[str, Any] = {"cwd": record.cwd}
        fields["mcpServers"] = [mcp_entry(server, agent) for server in provider.mcp_servers]
        plan = self._process.plan
        fields = merged(fields, self._quirks.session_fields(agent, plan.launch, plan.setup))
        self._notices += [Notice(severity="warning", text=t) for t in plan.setup.folder.notices]
        native_prompt = None
        if provider.system_prompt:
            native_prompt = self._quirks.system_prompt_fields(agent, provider.system_prompt)
        self._fields = merged(fields, native_prompt or {})

        state = await self._continue()
        if state is None:
            await self._make("session/new", {})
        record = self._record
        same_total = state and record.conversation != "borrowed"
        carries_cost = same_total and self._quirks.cost_survives_resume(agent)
        native = native_prompt is not None
        # Format 1 kept the total beside the record.
        total = self._stored.cost if record.cost_total is None else record.cost_total
        settle = _REPLAY_BEGUN_SECONDS if router.replayed else _REPLAY_OVERDUE_SECONDS
        return Connection(
            self._process,
            provider,
            self._planner,
            agent,
            conversation=state or "new",
            has_system_prompt=native or bool(state and record.system_prompt_sent),
            native_system_prompt=native,
            instructions_digest=record.instructions_digest if state else "",
            launched_on=self._planner.launch_model(record.model),
            resumed=state is not None,
            notices=self._notices,
            cost=total if carries_cost else 0,
            settle_seconds=settle if router.replaying else 0,
        )

    async def _authenticate(self) -> None:
        """Only when asked to: a method may open a browser, or write the user's login."""
        method = self._provider.auth_method
        if method is None or method in self._quirks.auth_methods:
            return
        offered = [
            id_ for id_, m in self._agent.auth_methods.items() if m.get("type") != "terminal"
        ]
        if method not in offered:
            known = suggest(method, {**self._quirks.auth_methods, **dict.fromkeys(offered)})
            message = f"{self._provider.name} has no auth_method {quote(method)}. {known}"
            raise BridgeError("invalid_argument", message)
        await self._call("authenticate", {"methodId": method})

    async def _continue(self) -> Conversation | None:
        """Open the record's conversation. None if a new one must, and may, take its place."""
        record, router = self._record, self._process.router
        if record.provider_session_id is None:
            return None
        refusal = None
        try:
            if record.conversation == "borrowed":
                if await self._fork():
                    return "forked"
            elif await self._worth_resuming(record.provider_session_id) and await self._resume(
                record.provider_session_id
            ):
                return record.conversation
        except BridgeError as error:
            if error.code != METHOD_NOT_FOUND:
                lost = error.kind == "provider_error" and error.code in _LOST_CODES
                if not lost and not session_is_gone(error):
                    raise
                refusal = error
        if record.conversation == "new":
            text = f"{self._provider.name} kept nothing of the unanswered prompt, and starts anew."
            router.on_event(Notice(text=text))
        elif not self._has_transcript or (refusal and record.conversation == "established"):
            raise conversation_lost(self._provider, refusal)
        router.replaying = False
        return None

    async def _worth_resuming(self, session_id: str) -> bool:
        """A transcript serves better than a part of the conversation, and a part than nothing."""
        if await run_sync(self._quirks.resumes_whole, self._process.plan.launch, session_id):
            return True
        text = f"{self._provider.name} cannot bring back the whole conversation"
        if self._has_transcript:
            text += ", so it starts anew and is given the transcript."
        else:
            text += ", and there is no transcript. It goes on with the part that it has."
            self._record = self._record._with(system_prompt_sent=False, instructions_digest="")
        self._notices.append(Notice(severity="warning", text=text))
        return not self._has_transcript

    async def _resume(self, session_id: str) -> bool:
        if (method := self._quirks.resume_method(self._agent)) is None:
            return False
        self._process.client.session_id = session_id
        self._process.router.replaying = method == "session/load"
        await self._call(method, {"sessionId": session_id, **self._fields})
        settings = self._process.client.settings
        if self._stored.offered and not settings.offered.options:
            settings.recall(self._stored.offered)
        return True

    async def _fork(self) -> bool:
        can_replay = dig(self._agent.capabilities, "loadSession")
        if not self._agent.can("fork") or (self._fork_point and not can_replay):
            return False
        router = self._process.router
        router.replaying = True
        session_id = await self._make(
            "session/fork", {"sessionId": self._record.provider_session_id}
        )
        router.replaying = False
        if self._fork_point:
            return await self._is_at_fork_point(session_id)
        if self._quirks.resumes_its_fork and self._agent.can("resume"):
            try:
                await self._resume(session_id)
            except BridgeError as error:
                if error.code is None:
                    raise
                logger.debug("The fork was open already: %s", error)
        return True

    async def _is_at_fork_point(self, session_id: str) -> bool:
        """The copy's replay shows whether its source had moved on."""
        router = self._process.router
        router.replay = replay = Replay()
        router.replaying = True
        try:
            await self._call("session/load", {"sessionId": session_id, **self._fields})
        except BridgeError as error:
            if error.code is None:
                raise
            logger.debug("The fork could not be replayed: %s", error)
            return False
        finally:
            router.replay = None
        return replay.ends_with(self._fork_point)

    async def _make(self, method: str, params: dict[str, Any]) -> str:
        client, name = self._process.client, self._provider.name
        client.session_id = None
        session_id = dig(await self._call(method, params | self._fields), "sessionId")
        if not isinstance(session_id, str) or session_id in ("", params.get("sessionId")):
            message = f"{name} answered {method} without a new session id. Check its command."
            raise BridgeError("provider_error", message)
        client.session_id = session_id
        await self._quirks.name_session(client, self._agent, self._record.name or "acp-bridge")
        return session_id

    async def _call(self, method: str, params: dict[str, Any]) -> Any:
        self.phase = method
        return await self._process.client.call(method, params)
