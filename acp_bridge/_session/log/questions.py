"""Under "ask": questions that wait in the log, for whoever answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import anyio

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.snapshot import new_id
from acp_bridge._model.types import Elicitation, PermissionRequest
from acp_bridge._runner.requests import check_form, pick_option
from acp_bridge._session.log.lines import to_json, to_line
from acp_bridge._session.log.log import Log
from acp_bridge._session.read_only import check_answer
from acp_bridge._session.record import Record
from acp_bridge._util.secrets import Secrets
from acp_bridge.entries import Question, QuestionEnded
from acp_bridge.events import Event

Answer = bool | str | Mapping[str, Any] | None


@dataclass
class _Open:
    request: PermissionRequest | Elicitation
    answered: anyio.Event = field(default_factory=anyio.Event)
    value: Answer = None


class Questions:
    """Owns the open questions. They end with their process, so the store has only their entries."""

    def __init__(self, log: Log, record: Record) -> None:
        self._record = record
        self._log = log
        self._open: dict[str, _Open] = {}
        self._unattended = False

    def __contains__(self, question_id: str) -> bool:
        return question_id in self._open

    async def ask(
        self,
        request: PermissionRequest | Elicitation,
        put: Callable[[Event], None],
    ) -> Any:
        """The answer, or a refusal once it is overdue. `put` adds an event to the log."""
        question_id, reason = new_id(), "withdrawn"
        is_permission = isinstance(request, PermissionRequest)
        fields = {name: value for name, value in request if name != "session_id"}
        if isinstance(request, PermissionRequest):
            fields["forbidden_options"] = _forbidden_options(request)
        self._open[question_id] = question = _Open(request)
        if self._unattended:
            question.answered.set()
        try:
            put(Question(question_id=question_id, **fields))
            await self._log.save().wait()
            with anyio.move_on_after(self._record.provider.timeouts.question):
                await question.answered.wait()
            reason = "answered" if question.answered.is_set() else "timeout"
        finally:
            del self._open[question_id]
            put(QuestionEnded.model_validate({"question_id": question_id, "reason": reason}))
        return (question.value or False) if is_permission else question.value

    async def ask_outside_a_turn(
        self, request: PermissionRequest | Elicitation, secrets: Secrets
    ) -> Any:
        """For a turn that was not submitted, or for none."""

        def put(event: Event) -> None:
            self._log.add([to_line(None, to_json(event, secrets))])

        async with self._log.writing():
            try:
                return await self.ask(request, put)
            finally:
                with anyio.CancelScope(shield=True):
                    await self._log.save().wait()

    def refuse_all(self) -> None:
        """The open questions and all later ones, since whoever would have answered has gone."""
        self._unattended = True
        for question in self._open.values():
            question.answered.set()

    def answer(self, question_id: str, value: Answer) -> None:
        """A wrong answer leaves the question open."""
        question = self._open.get(question_id)
        if not question or question.answered.is_set():
            raise BridgeError(
                "invalid_argument",
                f"Question {quote(question_id)} is not open. It may have been answered, timed out "
                "or withdrawn: follow the log for the open ones.",
            )
        if isinstance(question.request, PermissionRequest):
            option = pick_option(question.request.options, value, may_allow_always=False)
            check_answer(question.request, option)
        elif value is not None:
            check_form(value)
        question.value = value
        question.answered.set()


def _forbidden_options(request: PermissionRequest) -> list[str]:
    """The ids that `answer` would refuse from the turn's own caller, whose context this runs in."""
    forbidden = []
    for option in request.options:
        try:
            check_answer(request, option)
        except BridgeError:
            forbidden.append(option.id)
    return forbidden
