"""One scenario's run against one agent: what the scenario works with, and its verdict."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import anyio
from anyio.to_thread import run_sync

from acp_bridge._api.bridge import Bridge
from acp_bridge._api.session import Session
from acp_bridge._api.turn import Turn
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Permissions, Result
from acp_bridge._model.values import T
from acp_bridge._providers.bases import profile_of
from acp_bridge._tools.function import Tools
from acp_bridge.events import HistoryHandedOver
from acp_bridge.testing._rig import scratch
from acp_bridge.testing._subject import Subject
from acp_bridge.testing._witness import Seen, Witness

Outcome = Literal["pass", "fail", "not offered", "handed over", "unverified"]
Mend = dict[str, Any]
"""Traits, by name, that might put a failure right."""
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Verdict:
    scenario: str
    outcome: Outcome
    detail: str
    models: list[str] = field(default_factory=list)
    """The models that the witness saw, in order of first use."""
    trace: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The messages on the wire, kept for a failure."""
    started: bool = False
    """Whether the agent got as far as a session."""
    mends: Sequence[Mend] = ()


class NoPass(Exception):
    """Ends a scenario with any other outcome."""

    def __init__(self, outcome: Outcome, detail: str, mends: Sequence[Mend] = ()) -> None:
        super().__init__(detail)
        self.outcome = outcome
        self.mends = mends


def check(holds: object, otherwise: str, *mends: Mend) -> None:
    if not holds:
        raise NoPass("fail", otherwise, mends)


async def read_until(turn: Turn, condition: Callable[[], object], seconds: float = 60) -> bool:
    """Wait for what happens in another process during a turn, and say whether it did.

    The turn is read meanwhile. Left unread, it would hold back an agent that has much to say.
    """
    with anyio.move_on_after(seconds) as waiting:
        while not await run_sync(condition):
            with anyio.move_on_after(_POLL_SECONDS):
                async for _ in turn:
                    pass
                await anyio.sleep_forever()  # A command in the background outlasts its turn.
    return not waiting.cancelled_caught


class Trial:
    def __init__(
        self,
        provider: Provider,
        witness: Witness | None,
        root: Path,
        subject: Subject,
        stack: ExitStack,
    ) -> None:
        self.provider = provider
        self.root = root
        self.home = root / "home"
        self.cwd = root / "project"
        self._stack = stack
        self.maybe_witness = witness
        self.may_install = subject.may_install
        self.models_to_try = subject.models_to_try
        self.started = False
        self.handed_over = False
        """Whether the bridge had to give the agent a transcript."""

    @property
    def witness(self) -> Witness:
        if not self.maybe_witness:
            raise NoPass("unverified", "nothing can see this agent's model calls")
        return self.maybe_witness

    @property
    def patience(self) -> float:
        """The seconds to wait for the agent to act, which end before its turn times out."""
        return self.provider.timeouts.turn / 2

    def change_provider(self, **fields: Any) -> None:
        """For the bridges that are made from now on."""
        self.provider = Provider(**dict(self.provider) | fields)

    def bridge(self) -> Bridge:
        return Bridge(
            state_dir=self.root / "state",
            providers=[self.provider],
            install=self.may_install,
            trace=self.root / "trace",
        )

    @asynccontextmanager
    async def session(
        self,
        *,
        permissions: Permissions = "deny",
        start: bool = True,
        tools: Tools | None = None,
        env: Mapping[str, str] | None = None,
    ) -> AsyncIterator[Session]:
        """A new session, in a bridge of its own. `env` has further variables for the agent."""
        provider = self.provider.model_copy(update={"env": {**self.provider.env, **(env or {})}})
        async with self.bridge() as bridge:
            session = await bridge.create_session(
                provider, cwd=self.cwd, permissions=permissions, tools=tools
            )
            if start:
                await session.start()
                self.started = True
            yield session

    async def turn(self, session: Session, text: str, **how: Any) -> tuple[Result, Seen]:
        """Prompt, and hold what the witness saw against the session's choices and the result."""
        if not self.maybe_witness:
            await session.start()  # a choice that does not even read back is still a failure
        witness = self.witness
        before = len(await self.seen())
        async with session.stream(text, **how) as turn:
            async for event in turn:
                self.handed_over |= isinstance(event, HistoryHandedOver)
        result, requests = turn.result, (await self.seen())[before:]
        check(requests, f"the turn ended, and {witness.name} saw {witness.in_place_of_a_call()}")
        if self.provider.gateway in ("observe", "enforce"):
            check(result.model_evidence == "witnessed", "the turn went round the gateway")
        for seen in requests:
            self.judge(session, result, seen)
        check(text in requests[-1].text, f"{witness.name} did not see the prompt")
        return result, requests[-1]

    async def enter(self, resource: AbstractContextManager[T]) -> T:
        """Keep a blocking resource until the scenario has ended."""
        return await run_sync(self._stack.enter_context, resource)

    async def seen(self) -> list[Seen]:
        return await run_sync(self.witness.seen)

    async def until(self, condition: Callable[[], object], otherwise: str, seconds: float) -> None:
        """For what happens in another process between turns, which has no event to wait on."""
        with anyio.move_on_after(seconds) as waiting:
            while not await run_sync(condition):  # noqa: ASYNC110
                await anyio.sleep(_POLL_SECONDS)
        check(not waiting.cancelled_caught, otherwise)

    def judge(self, session: Session, result: Result, seen: Seen) -> None:
        saw, effort = f"{self.witness.name} saw", session.config_options.get("effort")
        for model, how in ((session.model, "chosen"), (result.model, "reported")):
            check(
                self._ran(model, seen),
                f"{model} was {how}, but {saw} {seen.model}",
                self._restart_for("model"),
            )
        if effort and seen.effort is None and not self.witness.knows_agent:
            raise NoPass("unverified", f"{saw} no effort, which this agent may send another way")
        check(
            effort in (None, seen.effort),
            f"effort {effort} was chosen, but {saw} {seen.effort}",
            self._restart_for("effort"),
        )

    def _restart_for(self, setting: str) -> Mend:
        return {"restart_for": [*profile_of(self.provider).restart_for, setting]}

    def _ran(self, model: str | None, seen: Seen) -> bool:
        routing = profile_of(self.provider).routing
        return model is None or routing.same_model(model, seen.model or "")


Scenario = Callable[[Trial], Awaitable[str]]
"""Returns what it showed, or raises `NoPass`."""


async def run(name: str, scenario: Scenario, subject: Subject) -> Verdict:
    """Raises only if the agent is not installed or not properly described."""

    def set_up() -> Trial:
        root = stack.enter_context(scratch())
        return Trial(*stack.enter_context(subject.staged(root)), root, subject, stack)

    stack = ExitStack()
    try:
        trial = await run_sync(set_up)
        outcome, detail, mends = await _play(scenario, trial)
        seen = await trial.seen() if trial.maybe_witness else []
        models = list(dict.fromkeys(request.model for request in seen if request.model))
        trace = await run_sync(read_trace, trial.root / "trace") if outcome == "fail" else []
        return Verdict(name, outcome, detail, models, trace, trial.started, mends)
    finally:
        with anyio.CancelScope(shield=True):
            await run_sync(stack.close)


async def _play(scenario: Scenario, trial: Trial) -> tuple[Outcome, str, Sequence[Mend]]:
    try:
        detail = await scenario(trial)
    except NoPass as verdict:
        return verdict.outcome, str(verdict), verdict.mends
    except BridgeError as error:
        if error.kind == "provider_not_installed":
            raise
        if error.kind == "auth_required" and not trial.maybe_witness:
            return "unverified", "the agent wants a login, and is given none", ()
        unlisted = trial.models_to_try and error.kind in ("unknown_model", "unsupported")
        return "fail", f"{error.kind}: {error}", [{"takes_any_model": True}] if unlisted else ()
    if trial.handed_over:
        return "handed over", f"{detail}, from the bridge's transcript", ()
    return "pass", detail, ()


def read_trace(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]
