"""Given what was chosen and what a provider offers, the next call to make. No I/O.

Options depend on the model, so the plan is made one step at a time: take a step, read the
provider's answer back, and ask again until there is none. `done` has the values that this process
was sent. A choice is in force only if it was sent and still reads back, which covers a fresh
process, a new choice and a provider that drifted with one rule.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from acp_bridge._model.errors import BridgeError, quote, suggest
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Offered, Option, OptionValue
from acp_bridge._providers.bases import profile_of, unlisted_globs
from acp_bridge._providers.profile import Profile

Done = Mapping[str, OptionValue]


@dataclass(frozen=True)
class Step:
    option: Option
    value: OptionValue


class Relaunch:
    """The chosen model can only be named at launch, and this process was not given it."""


@dataclass(frozen=True)
class Planner:
    provider: str
    profile: Profile
    unlisted: Sequence[str]

    @classmethod
    def of(cls, provider: Provider) -> "Planner":
        return cls(provider.name, profile_of(provider), unlisted_globs(provider))

    def next_step(
        self,
        model: str | None,
        options: Mapping[str, OptionValue],
        offered: Offered,
        done: Done,
        launched_on: str | None,
    ) -> Step | Relaunch | None:
        if model is not None:
            step = self.model_step(model, offered)
            if step is None:
                if launched_on != model:
                    return Relaunch()
                routing = self.profile.routing
                if offered.model and not routing.same_model(model, offered.model):
                    raise self.not_applied("model", model, offered.model)
            elif not _in_force(step, done):
                return step
        # Two ids can name one option, such as `effort` and its native id: the later wins.
        wanted = [self.option_step(*choice, model, offered) for choice in options.items()]
        steps = {step.option.id: step for step in wanted}
        mode = offered.option("mode")
        if not (mode and mode.id in steps):
            unmet = (s for s in self._asking(offered) if not self._seems_met(s, done))
            step = next((s for s in unmet if s.option.id not in steps), None)
            if step:
                return step
        return next((step for step in steps.values() if not _in_force(step, done)), None)

    def launch_model(self, model: str | None) -> str | None:
        """The model to name at launch, before it is known whether the provider lists it."""
        at_launch = self.profile.unlisted_at_launch or "model" in self.profile.option_variables
        return model if model and at_launch and self._allows(model) else None

    def model_step(self, model: str, offered: Offered) -> Step | None:
        """The call that sets a model, or None if only a launch can."""
        option = offered.option("model")
        routing = self.profile.routing
        listed = routing.offered_as(model, option.values) if option else None
        if option and listed:
            return Step(option, listed)
        if self.launch_model(model):
            return None
        if not option:
            message = f"{self.provider} has no way to choose a model. Clear the choice with None."
            raise BridgeError("unsupported", message, remedy="clear_choice")
        if self._allows(model) or (self.profile.takes_any_model and not option.choices):
            return Step(option, model)
        others = f" It also runs ids like {', '.join(self.unlisted)}." if self.unlisted else ""
        raise BridgeError(
            "unknown_model",
            f"{self.provider} has no model {quote(model)}. {suggest(model, option.values)}{others}",
            data={"choices": option.values},
        )

    def option_step(
        self, config_id: str, value: OptionValue, model: str | None, offered: Offered
    ) -> Step:
        who = f"{self.provider} on {quote(model)}" if model else self.provider
        option, model_option = offered.option(config_id), offered.option("model")
        if option is None or option is model_option:
            known = [other.id for other in offered.options if other is not model_option]
            raise BridgeError(
                "unknown_option",
                f"{who} has no option {quote(config_id)}. {suggest(config_id, known)} "
                "Clear the option with None; configure() can change the model in the same step.",
                data={"choices": known},
                remedy="clear_choice",
            )
        if option is offered.option("mode") and value not in option.values:
            value = self.profile.renamed_modes.get(str(value), value)
        if option.type == "boolean":
            flag = {"true": True, "false": False}.get(str(value).lower())
            if flag is not None:
                return Step(option, flag)
        elif value in option.values:
            return Step(option, value)
        choices = ["true", "false"] if option.type == "boolean" else option.values
        raise BridgeError(
            "unknown_option",
            f"{who} has no {quote(config_id)} of {quote(value)}. {suggest(value, choices)}",
            data={"choices": choices},
        )

    def not_applied(self, option_id: str, value: OptionValue, found: object) -> BridgeError:
        return BridgeError(
            "not_applied",
            f"{self.provider} was given {quote(value)} for {quote(option_id)}, but reports "
            f"{'nothing' if found is None else quote(found)}. "
            "Choose another value, or clear the choice with None.",
            remedy="clear_choice",
        )

    def _asking(self, offered: Offered) -> Iterator[Step]:
        """The settings under which the agent asks before an edit or a command."""
        mode = offered.option("mode")
        if mode:
            yield from [Step(mode, id_) for id_ in self.profile.asking_modes if id_ in mode.values][
                :1
            ]
        for config_id, value in self.profile.asking_options.items():
            if offered.option(config_id):
                yield self.option_step(config_id, value, None, offered)

    def _seems_met(self, step: Step, done: Done) -> bool:
        if self.profile.misreports_mode:
            return _in_force(step, done)
        return step.option.current == step.value

    def _allows(self, model: str) -> bool:
        return any(fnmatchcase(model, glob) for glob in self.unlisted)


def _in_force(step: Step, done: Done) -> bool:
    # Never on the reading alone: until a value is set, providers may misreport it.
    return done.get(step.option.id) == step.value == step.option.current
