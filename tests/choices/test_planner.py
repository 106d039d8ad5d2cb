"""The planner, against a model of a provider whose options depend on its model."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from acp_bridge import BridgeError, Offered, Option
from acp_bridge._providers.profile import Profile
from acp_bridge._runner.planner import Planner

MODELS = st.sampled_from(["small", "large", "tiny", "vendor-new"])
OPTION_IDS = st.sampled_from(["effort", "mode", "speed"])
VALUES = st.sampled_from(["default", "auto", "high"])
catalogues = st.dictionaries(
    MODELS, st.dictionaries(OPTION_IDS, st.lists(VALUES, min_size=1, unique=True)), min_size=1
)


class Simulated:
    """Setting the model resets every other option, as the worst real ones do."""

    def __init__(self, catalogue):
        self.catalogue = catalogue
        self.set("model", next(iter(catalogue)))

    def set(self, option_id, value):
        if option_id == "model":
            self.choices = {"model": list(self.catalogue), **self.catalogue.get(value, {})}
            self.values = {key: choices[0] for key, choices in self.choices.items()}
        self.values[option_id] = value

    @property
    def offered(self):
        return Offered(
            options=[
                Option(
                    id=key,
                    name=key,
                    current=self.values[key],
                    choices=[{"value": value, "name": value} for value in choices],
                )
                for key, choices in self.choices.items()
            ]
        )


@seed(1)
@settings(max_examples=400, deadline=None, database=None)
@given(catalogues, st.none() | MODELS, st.dictionaries(OPTION_IDS, VALUES), st.booleans())
@pytest.mark.slow
def test_it_reaches_the_choices_model_first_or_refuses_what_is_not_offered(
    catalogue, model, options, allows_unlisted
):
    planner = Planner("agent", Profile(), ["vendor-*"] if allows_unlisted else [])
    provider, done, calls = Simulated(catalogue), {}, []
    runnable = model in (None, *catalogue) or (allows_unlisted and model == "vendor-new")
    on_offer = catalogue.get(model or provider.values["model"], {})
    possible = runnable and all(value in on_offer.get(key, []) for key, value in options.items())
    try:
        while step := planner.next_step(model, options, provider.offered, done, None):
            assert step.option.id not in calls
            assert step.value in step.option.values or (runnable and step.value == model)
            provider.set(step.option.id, step.value)
            done[step.option.id] = step.value
            calls.append(step.option.id)
    except BridgeError as error:
        assert not possible
        assert error.kind == ("unknown_option" if runnable else "unknown_model")
        assert calls == (["model"] if model and runnable else [])
        return
    assert possible
    assert options.items() <= provider.values.items() and set(options) <= set(calls)
    if model:
        assert (calls[0], provider.values["model"]) == ("model", model)
    if "mode" not in options and "default" in on_offer.get("mode", []):
        assert provider.values["mode"] == "default"
