"""Processes that are started before a session needs them.

A spare has been launched in an empty directory and initialized, and has no conversation. A session
plans its launch as always, for its own folder, and takes a spare only if that comes out the same.
A sandbox cannot be changed once the process runs, so a confined spare serves one folder and policy.
"""

import logging
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.launch import Plan, empty_directory, plan_launch, scope_of
from acp_bridge._runner.gateway import route_for
from acp_bridge._runner.process import AgentProcess
from acp_bridge._runner.resources import Nobody, Resources
from acp_bridge._runner.session import AgentSession
from acp_bridge._sandbox.scope import Scope
from acp_bridge._util.jobs import in_background

logger = logging.getLogger("acp_bridge")

_HEAD_START_SECONDS = 3
# A provider's fields that act only through the launch, or in the request that opens a session.
_NOT_IN_A_PROCESS = {"mcp_servers", "session_meta", "system_prompt", "trust_folder"}


def _fields_in_a_process(provider: Provider) -> dict[str, object]:
    fields = {name: value for name, value in provider if name not in _NOT_IN_A_PROCESS}
    # Behind a proxy, host tools add to NO_PROXY. The recipe still compares it.
    return fields | {"env": {k: v for k, v in provider.env.items() if k.lower() != "no_proxy"}}


@dataclass(frozen=True)
class _Recipe:
    """How to start a spare. Equal recipes give processes that can stand in for each other."""

    plan: Plan = field(compare=False)
    takes_forms: bool
    terms: object = field(repr=False)
    fence: object = field(repr=False)
    """Equal if the sandboxes would be, or else the notices about having none."""

    @classmethod
    async def of(cls, plan: Plan, takes_forms: bool) -> "_Recipe | None":
        provider, launch = plan.provider, plan.launch
        rules = profile_of(provider).folder
        terms = rules.spare_terms(plan.setup) if rules else ()
        if terms is None:
            return None
        terms = (list(launch.command), dict(launch.env), terms, await run_sync(_routing_of, plan))
        return cls(plan, takes_forms, terms, await run_sync(_fence_of, plan))


def _routing_of(plan: Plan) -> object:
    """A process takes these from the settings once, at its start, and a folder's count too."""
    try:
        return route_for(plan), profile_of(plan.provider).routing.aliases(plan.launch, plan.setup)
    except BridgeError as error:  # The start will raise it, unless `around_process` mends it.
        return error.message, plan.setup.folder.findings


def _fence_of(plan: Plan) -> object:
    fence, notices = plan.fence()
    if not fence:
        return notices
    # A sandbox holds on to a directory itself, which may since have been deleted and made anew.
    inodes = [os.stat(place).st_ino for place in fence.scope.workplaces if os.path.exists(place)]
    return fence.backend, fence.paths, inodes


def _hosts_scope(plan: Plan, hidden: Sequence[Path]) -> Scope | None:
    try:
        return scope_of(replace(plan.launch, cwd=os.getcwd()), (), hidden)
    except FileNotFoundError:  # The host's directory has been deleted.
        return plan.scope


@dataclass(eq=False)
class _Spare:
    recipe: _Recipe
    process: AgentProcess
    settled: anyio.Event = field(default_factory=anyio.Event)
    """Set once it is initialized, or has failed to be."""


class Spares:
    """Owns one provider's spares, from their start until each is taken or ends."""

    def __init__(self, resources: Resources, provider: Provider, count: int) -> None:
        self._resources = resources
        self._pool = resources.pool
        self._provider = provider
        self._count = count
        self._spares: list[_Spare] = []
        self._taken: list[AgentProcess] = []
        self._usual: Plan | None = None
        self._recipe: _Recipe | None = None
        self._last_missed: _Recipe | None = None
        self._listed: list[str] | None = None
        self._paused = False
        """After a failure, until a session next starts: a broken provider must not spin."""
        self._changed = self._pool.changed
        self._job = in_background(resources.tasks, self._run)

    def may_list(self, model: str) -> bool:
        """Whether a call can probably set it, so that it need not be part of the launch.

        Only a session shows the list. After a wrong guess the session starts again, knowing it.
        """
        profile = profile_of(self._provider)
        if self._listed is None:
            return profile.lists_full_ids
        return profile.routing.offered_as(model, self._listed) is not None

    def note_offer(self, agent: AgentSession) -> None:
        if agent.setup.unlisted_model is None:  # or that would be in the list
            self._listed = agent.offered.models

    async def take(self, plan: Plan, takes_forms: bool) -> AgentProcess | None:
        """A running process for this plan, if there is one. Give it an owner before any wait."""
        self._paused = False
        self._changed.wake()
        wanted = await _Recipe.of(plan, takes_forms) if self._serves(plan.provider) else None
        if not wanted:
            return None
        spare = next((s for s in self._spares if s.recipe == wanted), None)
        if not spare:
            self._note_miss(wanted)
            return None
        self._last_missed = None
        self._spares.remove(spare)
        process = spare.process
        self._taken.append(process)
        process.set_busy()
        try:
            await spare.settled.wait()  # one that is still starting has a lead all the same
        except BaseException:
            process.end()
            raise
        if process.running:
            return process
        await process.stop()
        return None

    def dismiss(self) -> None:
        self._job.cancel()
        for spare in self._spares:
            spare.process.end()

    async def wait_for_ending(self) -> None:
        await self._job.stop()
        for spare in self._spares:
            await spare.process.stop()

    def _serves(self, provider: Provider) -> bool:
        return _fields_in_a_process(provider) == _fields_in_a_process(self._provider)

    def _note_miss(self, wanted: _Recipe) -> None:
        """Spares follow the last start's sandbox, and all else once two in a row have agreed."""
        has_moved = bool(self._recipe and self._recipe.fence != wanted.fence)
        follows, self._last_missed = has_moved or wanted == self._last_missed, wanted
        # Another launch may trust the empty directory, and so any settings above it.
        usual = self._usual
        if follows and usual and not usual.setup.folder.kept_out:
            launch = replace(wanted.plan.launch, cwd=usual.launch.cwd, session_id=None)
            self._recipe = replace(wanted, plan=replace(wanted.plan, launch=launch))
            if self._spares:
                self._spares.pop(0).process.end()

    async def _run(self) -> None:
        while True:
            await self._wait_for_need()
            try:
                recipe = self._recipe or await self._usual_recipe()
                if not recipe:
                    logger.warning("%s cannot use spares, and gets none.", self._provider.name)
                    return
                await self._start(recipe)
            except BridgeError as error:
                self._pause(f"could not be started: {error}")

    async def _wait_for_need(self) -> None:
        while True:
            # A start would take the processor from the session that has just taken a spare.
            with anyio.move_on_after(_HEAD_START_SECONDS):
                while any(p.alive and not p.idle for p in self._taken):
                    await self._changed.wait()
            self._taken.clear()
            for spare in [s for s in self._spares if s.process.ended.is_set()]:
                self._spares.remove(spare)
                if not spare.process.dismissed:
                    self._pause("ended by itself.")
            if len(self._spares) < self._count and self._pool.has_room and not self._paused:
                return
            await self._changed.wait()

    async def _usual_recipe(self) -> _Recipe | None:
        """For a session with nothing chosen, in the host's own directory if that is a plain one."""
        resources, provider = self._resources, self._provider
        if provider.around_process:  # it may give each process its own key, or its own place
            return None
        plan = await plan_launch(
            provider,
            await empty_directory(provider),
            None,
            hidden=resources.hidden,
            may_install=resources.may_install,
            watchdog=resources.watchdog,
            report=logger.warning,
        )
        self._usual = replace(plan, scope=await run_sync(_hosts_scope, plan, resources.hidden))
        self._recipe = await _Recipe.of(self._usual, takes_forms=False)
        return self._recipe

    async def _start(self, recipe: _Recipe) -> None:
        resources = self._resources
        async with resources.starting, AsyncExitStack() as held:
            if not resources.pool.has_room:
                return
            slot = held.enter_context(resources.pool.reserve())
            process = AgentProcess(resources, recipe.plan, Nobody(), slot, held.pop_all())
            spare = _Spare(recipe, process)
            self._spares.append(spare)
            resources.pool.idle(slot, process.end, first=True)
            try:
                await process.initialize(takes_forms=recipe.takes_forms)
            except BaseException as error:
                gave_way = process.dismissed and isinstance(error, Exception)
                await process.stop()
                if not gave_way:
                    raise
            finally:
                spare.settled.set()

    def _pause(self, why: str) -> None:
        self._paused = True
        logger.warning("A spare %s %s", self._provider.name, why)
