"""Finding the traits that put a failed scenario right. Each guess is tried before it is told."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from acp_bridge._model.traits import Traits, laid_over
from acp_bridge._model.types import Offered, Option
from acp_bridge.testing._subject import Subject
from acp_bridge.testing._trial import Mend, Scenario, Verdict, run

_MOST_GUESSES = 8  # each costs a run of the scenario
_MOST_TRAITS = 3  # for one scenario


async def mend(verdict: Verdict, scenario: Scenario, subject: Subject, found: Mend) -> Mend:
    """`found` has what earlier scenarios needed. Returns it with what this one needs, if any."""
    if subject.provider.base not in (None, "fake") or not verdict.mends:
        return found

    async def search(traits: Mend, failed: Verdict, depth: int) -> Mend | None:
        for guess in failed.mends[:_MOST_GUESSES]:
            again = await run(verdict.scenario, scenario, _having(subject, traits | guess))
            # An agent can run in the sandbox although the stub knows no tool to probe that with.
            runs_confined = "state_paths" in guess and again.outcome == "unverified"
            if again.outcome in ("pass", "handed over") or runs_confined:
                return traits | guess
            got_further = again.mends and guess not in again.mends and depth > 1
            if got_further and (more := await search(traits | guess, again, depth - 1)):
                return more
        return None

    if found:
        verdict = await run(verdict.scenario, scenario, _having(subject, found))
    return await search(found, verdict, _MOST_TRAITS) or found


def as_toml(name: str, traits: Mend) -> list[str]:
    header = f"[providers.{_key(name)}.traits]"
    return [header, *(f"{trait} = {_value(value)}" for trait, value in traits.items())]


def ways_to_ask(offered: Offered) -> list[Mend]:
    """Each mode, and each value of a switch that is neither model, effort nor mode."""
    mode, known = offered.option("mode"), [*map(offered.option, ("model", "effort", "mode"))]
    switches = [option for option in offered.options if option not in known]
    return [
        *({"asking_modes": [value]} for value in (mode.values if mode else ())),
        *({"asking_options": {o.id: value}} for o in switches for value in _values(o)),
    ]


def ways_to_show_failure(pieces: Sequence[str]) -> list[Mend]:
    """From the pieces of an answer that should have been an error."""
    pieces = [piece for piece in pieces if piece.strip()]
    if not pieces:
        return [{"empty_turn_fails": True}]
    *earlier, last = map(_prefix, pieces)
    if not last:
        return []
    remarks = list(dict.fromkeys(prefix for prefix in earlier if prefix not in (None, last)))
    return [{"error_prefix": last} | ({"notice_prefixes": remarks} if remarks else {})]


def ways_to_think(offered: Offered) -> list[Mend]:
    sounds_right = re.compile("effort|reason|think|thought", re.IGNORECASE)
    return [{"effort_option": o.id} for o in offered.options if sounds_right.search(o.id + o.name)]


def _prefix(piece: str) -> str | None:
    """A label such as `Error: `. A first word alone could as well begin a true answer."""
    label = re.match(r"\[[^\]\d]{1,30}\] ?|[^:\d]{1,40}: ", piece)
    return label[0] if label and label[0].isprintable() else None


def _values(option: Option) -> Sequence[str | bool]:
    return [False, True] if option.type == "boolean" else option.values


def _having(subject: Subject, traits: Mend) -> Subject:
    laid = laid_over(subject.provider.traits or Traits(), Traits(**traits))
    return replace(subject, provider=subject.provider.model_copy(update={"traits": laid}))


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(k)} = {_value(v)}" for k, v in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)
