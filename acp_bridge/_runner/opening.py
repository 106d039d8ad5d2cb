"""Giving an initialized process a conversation: a new one, a resumed one, a fork or a copy."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import anyio
from anyio.to_thread import run_sync

from acp_bridge._acp import verbs
from acp_bridge._acp.failures import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    session_is_gone,
)
from acp_bridge._acp.replay import Replay
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import McpServer
from acp_bridge._model.types import Message, Offered
from acp_bridge._providers.folders import merged
from acp_bridge._providers.launch import files_of
from acp_bridge._runner.erase import discard
from acp_bridge._runner.process import AgentProcess
from acp_bridge._runner.session import AgentSession, Origin, conversation_lost

logger = logging.getLogger("acp_bridge")

_LOST_CODES = (INVALID_PARAMS, INTERNAL_ERROR)  # what providers answer besides the proper -32002


class Opener:
    """`resume`, `fork` and `copy` give None if the agent has no such method.

    They raise `conversation_lost` if it has, and refuses. After either, `new` still works.
    """

    def __init__(self, process: AgentProcess, cwd: str, title: str) -> None:
        self._process = process
        self._client, self._router = process.client, process.router
        self._profile = profile = process.profile
        self._dialect = profile.dialect
        self._agent = agent = process.agent
        self._title = title
        self.prefers_copy = profile.prefers_copy
        provider, plan = process.provider, process.plan
        self._left_out = [s for s in provider.mcp_servers if s.optional and not self._can_use(s)]
        servers = [server for server in provider.mcp_servers if server not in self._left_out]
        fields = verbs.session_fields(agent, cwd, servers) | self._directory_fields()
        if provider.session_meta:
            fields["_meta"] = provider.session_meta
        if profile.session_meta:
            fields = merged(fields, {"_meta": profile.session_meta})
        fields = merged(fields, self._dialect.session_fields(agent, plan.launch, plan.setup))
        text = provider.system_prompt
        system_prompt = self._dialect.system_prompt_fields(agent, text) if text else None
        self._has_system_prompt = system_prompt is not None
        self._fields = merged(fields, system_prompt or {})

    async def new(self) -> AgentSession:
        self._router.drop_history(False)
        await verbs.new_session(self._client, self._fields)
        await self._dialect.name_session(self._client, self._agent, self._title)
        return self._opened("new", 0)

    async def prepare_resume(self, session_id: str) -> bool:
        """Bring the conversation to this directory. False if a resume would lose part of it."""
        launcher, plan = self._profile.launch, self._process.plan
        files, since = files_of(plan, session_id), self._profile.follows_moves_since
        if files and (since is None or self._agent.version < since):
            with self._changing_files("move"):
                await run_sync(files.follow_move)
        if files:
            with self._changing_files("take the grants out of"):
                await run_sync(files.drop_grants)
        return await run_sync(launcher.resumes_whole, plan.launch, session_id)

    async def resume(
        self, session_id: str, offered: Offered | None, cost: float | None, *, whole: bool
    ) -> AgentSession | None:
        """`offered` and `cost` are what an earlier process last said of this conversation."""
        with self._refusal_as_loss():
            if await self._resume(session_id, offered):
                cost = cost if self._profile.keeps_cost(self._agent.version) else 0
                return self._opened("resumed" if whole else "resumed_in_part", cost)
        return None

    async def fork(
        self, source_id: str, offered: Offered | None, ends_with: Sequence[Message]
    ) -> AgentSession | None:
        """Unless `ends_with` is empty, also None if the copy is not shown to end with it."""
        if not self._agent.can("fork") or (ends_with and not self._agent.can_replay):
            return None
        with self._refusal_as_loss():
            self._router.drop_history(True)
            await self._fork(source_id)
            fork_id, session = str(self._client.session_id), None
            try:
                session = await self._open_fork(fork_id, offered, ends_with)
            finally:
                if not session and fork_id != source_id:
                    await discard(self._process, fork_id)
            return session
        return None

    async def _open_fork(
        self, fork_id: str, offered: Offered | None, ends_with: Sequence[Message]
    ) -> AgentSession | None:
        await self._dialect.name_session(self._client, self._agent, self._title)
        self._router.drop_history(False)
        if ends_with:
            if not (await self._replay()).ends_with(ends_with):
                return None
        elif self._profile.resumes_its_fork and self._agent.can("resume"):
            await self._try_to_resume(fork_id, offered)
        return self._opened("forked", None if self._profile.fork_keeps_cost else 0)

    async def copy(
        self, source_id: str, offered: Offered | None, cut: str | None
    ) -> AgentSession | None:
        """A copy of the agent's files as far as `cut`. None if they are unknown, or not here."""
        files = files_of(self._process.plan, source_id)
        if not (files and self._agent.resume_method):
            return None
        copy_id, session = None, None
        try:
            # Shielded, since the id of what it makes must not be lost.
            with anyio.CancelScope(shield=True), self._changing_files("copy"):
                copy_id = await run_sync(files.duplicate, cut)
            if copy_id and await self.prepare_resume(copy_id):
                with self._refusal_as_loss():
                    await self._load(copy_id, offered)
                    session = self._opened("copied", 0)
        finally:
            if copy_id and not session:
                await discard(self._process, copy_id)
        return session

    @contextmanager
    def _changing_files(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            name = self._process.provider.name
            message = f"Cannot {verb} {name}'s conversation: {error}. Check its home."
            raise BridgeError("provider_error", message) from error

    async def _fork(self, source_id: str) -> None:
        try:
            await verbs.fork_session(self._client, source_id, self._fields)
        except BridgeError as error:
            # Some agents fork only a session that the same process has open. No built-in does,
            # and opening a session may write to it.
            if self._process.provider.base or not session_is_gone(error):
                raise
            if not await self._try_to_resume(source_id, None):
                raise
            await self._router.settle()
            self._router.drop_history(True)
            await verbs.fork_session(self._client, source_id, self._fields)

    async def _replay(self) -> Replay:
        """Empty if the agent refuses."""
        replay = Replay()
        self._router.drop_history(True, replay)
        try:
            await verbs.replay_session(self._client, self._fields)
        except BridgeError as error:
            if error.code is None:
                raise
            logger.debug("The fork could not be replayed: %s", error)
            return Replay()
        return replay

    async def _try_to_resume(self, session_id: str, offered: Offered | None) -> bool:
        """False if it refuses, as some agents do a session that any process of theirs has open."""
        try:
            return await self._resume(session_id, offered)
        except BridgeError as error:
            if error.code is None:
                raise
            logger.debug("The session may be open already: %s", error)
            self._recall(offered)
            return False

    async def _resume(self, session_id: str, offered: Offered | None) -> bool:
        if not self._agent.resume_method or self._agent.version < self._profile.resumes_since:
            return False
        await self._load(session_id, offered)
        return True

    async def _load(self, session_id: str, offered: Offered | None) -> None:
        method = self._agent.resume_method
        assert method
        self._router.drop_history(verbs.replays_history(method))
        await verbs.resume_session(self._client, method, session_id, self._fields)
        self._recall(offered)

    def _recall(self, offered: Offered | None) -> None:
        settings = self._client.settings
        if offered and not settings.offered.options:
            settings.recall(offered)

    def _opened(self, origin: Origin, cost: float | None) -> AgentSession:
        session = AgentSession(self._process, origin, cost, self._has_system_prompt)
        for server in self._left_out:
            session.warn(
                f"{self._agent.provider} cannot use the optional MCP server {quote(server.name)} "
                "here, and runs without it."
            )
        return session

    def _can_use(self, server: McpServer) -> bool:
        reaches = bool(server.command) or self._agent.reaches(server.transport)
        launcher, plan = self._profile.launch, self._process.plan
        return reaches and launcher.starts_mcp_servers(plan.launch)

    def _directory_fields(self) -> dict[str, Any]:
        directories = self._process.plan.setup.additional_dirs
        if not directories or self._profile.additional_dirs_at_launch:
            return {}
        if not self._agent.can("additionalDirectories"):
            raise BridgeError(
                "unsupported",
                f"{self._agent.provider} takes no additional directories. Use a newer release of "
                "it, or create a session in a directory that holds them all.",
            )
        return verbs.directory_fields(directories)

    @contextmanager
    def _refusal_as_loss(self) -> Iterator[None]:
        """An agent that advertises a method and lacks it leaves the block without an error."""
        try:
            yield
        except BridgeError as error:
            refused = error.kind == "provider_error" and error.code in _LOST_CODES
            if refused or session_is_gone(error):
                raise conversation_lost(self._process.provider, error) from None
            if error.code != METHOD_NOT_FOUND:
                raise
