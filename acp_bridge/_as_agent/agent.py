"""The methods that the protocol asks of an agent."""

import os
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import anyio
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync

from acp_bridge._api.bridge import Bridge, sessions_of
from acp_bridge._api.session import Session
from acp_bridge._as_agent import params
from acp_bridge._as_agent.catalogue import Catalogue
from acp_bridge._as_agent.chat import Chat
from acp_bridge._as_agent.choices import Choices, with_servers
from acp_bridge._as_agent.client import Client
from acp_bridge._as_agent.updates import title_and_time
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import ClientServer, Provider
from acp_bridge._model.types import Elicitation, PermissionRequest
from acp_bridge._session.arguments import check_key
from acp_bridge._version import __version__

Reply = dict[str, Any]

_INTRODUCTION = {
    "protocolVersion": 1,
    "agentInfo": {"name": "acp-bridge", "title": "acp-bridge", "version": __version__},
    "agentCapabilities": {
        "loadSession": True,
        "promptCapabilities": {"image": True, "embeddedContext": True},
        "mcpCapabilities": {"http": True, "sse": True},
        "sessionCapabilities": {"list": {}, "resume": {}, "fork": {}, "close": {}, "delete": {}},
    },
    "authMethods": [],  # Each provider has its own key or login.
}


@dataclass(frozen=True)
class Terms:
    """What the command line says of every session."""

    policy: Literal["deny", "read", "write", "all", "ask"]
    checkpoints: bool
    rebind: bool


class Agent:
    """Owns the sessions that the client has open."""

    def __init__(
        self, bridge: Bridge, catalogue: Catalogue, terms: Terms, client: Client, tasks: TaskGroup
    ) -> None:
        self._bridge = bridge
        self._catalogue = catalogue
        self._terms = terms
        self._client = client
        self._tasks = tasks
        self._chats: dict[str, Chat] = {}
        self._gates: dict[str, anyio.Lock] = defaultdict(partial(anyio.Lock, fast_acquire=True))
        """Every call passes its session's, in order. Only `_alone` stays inside."""

    async def show_new_lists(self) -> None:
        """Runs until it is cancelled."""
        while True:
            await self._catalogue.changed.wait()
            for chat in self._chats.values():
                chat.announce()

    async def cancel_all(self) -> None:
        async with anyio.create_task_group() as tasks:
            for chat in self._chats.values():
                tasks.start_soon(chat.cancel)

    async def close_all(self) -> None:
        async with anyio.create_task_group() as tasks:
            for chat in self._chats.values():
                tasks.start_soon(chat.session.close)

    async def initialize(self, given: params.Initialize) -> Reply:
        self._client.capabilities = given.client_capabilities
        return _INTRODUCTION

    async def authenticate(self, given: params.Params) -> Reply:
        message = "This agent has no login of its own. Log in with each provider's command."
        raise BridgeError("invalid_argument", message)

    async def new(self, given: params.NewSession) -> Reply:
        servers = given.servers()
        # The model is saved as a choice, so that the one in the picker is the one that runs.
        provider, model = await self._catalogue.first()
        session = await self._bridge.create_session(
            with_servers(provider, servers),
            cwd=given.cwd,
            model=model,
            checkpoints=self._terms.checkpoints,
            on_lost="transcript",  # In an editor nobody could do better than that.
            **self._callbacks(),
        )
        chat = await self._chat_for(session, servers)
        return {"sessionId": session.id, **self._begin(chat)}

    async def resume(self, given: params.OpenSession) -> Reply:
        async with self._alone(given.session_id):
            return self._begin(await self._open(given.session_id, given.cwd, given.servers()))

    async def load(self, given: params.OpenSession) -> Reply:
        async with self._alone(given.session_id):
            chat = await self._open(given.session_id, given.cwd, given.servers())
            await chat.replay()
            return self._begin(chat)

    async def fork(self, given: params.OpenSession) -> Reply:
        servers: Sequence[ClientServer] = given.servers()
        async with self._gates[given.session_id]:
            source = self._chats.get(given.session_id)
        inherited = source.choices.servers if source else []
        if source:
            fork = await source.fork(self._callbacks())
        else:
            session = await self._bridge.open_session(given.session_id, rebind=self._terms.rebind)
            fork = await session.fork(**self._callbacks())
        try:
            if given.mcp_servers is None:
                servers = inherited
            if servers != inherited:
                await fork.suspend()
            chat = await self._open(fork.id, given.cwd, servers)
        except BridgeError:
            await self._bridge.delete_session(fork.id)
            raise
        return {"sessionId": fork.id, **self._begin(chat)}

    async def list_sessions(self, given: params.ListSessions) -> Reply:
        records = await self._bridge.list_sessions()
        if given.cwd:
            directory = await run_sync(os.path.realpath, given.cwd)
            records = [record for record in records if record.cwd == directory]
        records.sort(key=lambda record: record.updated_at.timestamp(), reverse=True)
        # The client's own spelling of the directory, since it compares that with its project's.
        found = [
            {"sessionId": r.id, "cwd": given.cwd or r.cwd, **title_and_time(r)} for r in records
        ]
        return {"sessions": found}

    async def close(self, given: params.OfSession) -> Reply:
        async with self._alone(given.session_id):
            await self._close(given.session_id)
        return {}

    async def delete(self, given: params.OfSession) -> Reply:
        """The protocol lets a delete be repeated."""
        async with self._alone(given.session_id):
            await self._close(given.session_id)
            found = await sessions_of(self._bridge).store.find(check_key(given.session_id))
            if found:
                _check_is_id(given.session_id, found[0])
                await self._bridge.delete_session(given.session_id)
        return {}

    async def prompt(self, given: params.Prompt) -> Reply:
        chat = await self._chat(given.session_id)
        return await chat.prompt(given.parts())

    async def cancel(self, given: params.OfSession) -> Reply:
        chat = await self._chat(given.session_id)
        await chat.cancel()
        return {}

    async def set_option(self, given: params.SetOption) -> Reply:
        chat = await self._chat(given.session_id)
        return {"configOptions": await chat.choose(given.config_id, given.value)}

    async def set_mode(self, given: params.SetMode) -> Reply:
        chat = await self._chat(given.session_id)
        await chat.choose("mode", given.mode_id)
        return {}

    @asynccontextmanager
    async def _alone(self, session_id: str) -> AsyncIterator[None]:
        """For opening or closing a session. Its earlier calls have ended, and later ones wait.

        Its turns are cancelled, since the client would no longer answer their questions.
        """
        async with self._gates[session_id]:
            chat = self._chats.get(session_id)
            if chat:
                await chat.cancel()
                await chat.wait_for_earlier_calls()
            yield

    async def _chat(self, session_id: str) -> Chat:
        async with self._gates[session_id]:
            chat = self._chats.get(session_id)
        if not chat:
            message = f"Session {quote(session_id)} is not open. Load it, or begin a new one."
            raise BridgeError("session_not_found", message)
        return chat

    async def _close(self, session_id: str) -> None:
        chat = self._chats.pop(session_id, None)
        if chat:
            await chat.session.close()

    async def _provider_of(self, session_id: str) -> Provider:
        """It need not be among those in the picker, or the session could not be switched away."""
        sessions = sessions_of(self._bridge)
        record = (await sessions.store.get(check_key(session_id))).stored.record
        _check_is_id(session_id, record.id)
        return sessions.providers.get(record.provider)

    async def _open(self, session_id: str, cwd: str, servers: Sequence[ClientServer]) -> Chat:
        provider = await self._provider_of(session_id)
        earlier = self._chats.get(session_id)
        await self._catalogue.settle()
        session = await self._bridge.open_session(
            session_id,
            provider=with_servers(provider, servers),
            cwd=cwd,
            rebind=self._terms.rebind,
            **self._callbacks(),
        )
        if earlier and earlier.choices.servers != servers:
            await session.suspend()  # Only a start gives a provider its servers.
        return await self._chat_for(session, servers)

    async def _chat_for(self, session: Session, servers: Sequence[ClientServer]) -> Chat:
        choices = Choices(self._bridge, session, servers, self._catalogue)
        await choices.refresh()
        chat = self._chats.get(session.id)
        if chat and chat.session is session:
            chat.choices = choices
        else:
            chat = self._chats[session.id] = Chat(session, choices, self._catalogue, self._client)
        return chat

    def _begin(self, chat: Chat) -> Reply:
        chat.begin(self._tasks)
        return {"configOptions": chat.config_options()}

    def _callbacks(self) -> dict[str, Any]:
        policy = self._terms.policy
        return {
            "permissions": self._ask_permission if policy == "ask" else policy,
            "on_elicitation": self._ask_form if self._client.takes_forms else None,
        }

    async def _ask_permission(self, request: PermissionRequest) -> str | bool:
        chat = self._chats.get(request.session_id)
        return await chat.ask_permission(request) if chat else False

    async def _ask_form(self, form: Elicitation) -> dict[str, Any] | None:
        chat = self._chats.get(form.session_id)
        return await chat.ask_form(form) if chat else None


def _check_is_id(given: str, session_id: str) -> None:
    """The store also finds a session by its name, which would give one session two ids here."""
    if given != session_id:
        message = f"{quote(given)} is a session's name. Give its id, {session_id}."
        raise BridgeError("session_not_found", message)


METHODS: dict[str, tuple[type[params.Params], Callable[[Agent, Any], Awaitable[Reply]]]] = {
    "initialize": (params.Initialize, Agent.initialize),
    "authenticate": (params.Params, Agent.authenticate),
    "session/new": (params.NewSession, Agent.new),
    "session/load": (params.OpenSession, Agent.load),
    "session/resume": (params.OpenSession, Agent.resume),
    "session/fork": (params.OpenSession, Agent.fork),
    "session/list": (params.ListSessions, Agent.list_sessions),
    "session/close": (params.OfSession, Agent.close),
    "session/delete": (params.OfSession, Agent.delete),
    "session/prompt": (params.Prompt, Agent.prompt),
    "session/cancel": (params.OfSession, Agent.cancel),
    "session/set_config_option": (params.SetOption, Agent.set_option),
    "session/set_mode": (params.SetMode, Agent.set_mode),
}
