"""From a provider to its profile. A built-in's code is imported when it is first needed."""

import os
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import cast

from acp_bridge._model.provider import BUILT_INS, Provider
from acp_bridge._model.traits import laid_over
from acp_bridge._providers.observer import TraitObserver
from acp_bridge._providers.profile import Profile
from acp_bridge._providers.setup import Rights, Trust


class _Bases(Mapping[str, Profile]):
    def __getitem__(self, name: str) -> Profile:
        if name not in BUILT_INS:
            raise KeyError(name)
        if name.startswith("fake"):
            return cast(Profile, import_module("acp_bridge._providers.fakes").PROFILES[name])
        return cast(Profile, import_module(f"acp_bridge._providers.{name}").PROFILE)

    def __contains__(self, name: object) -> bool:
        return name in BUILT_INS

    def __iter__(self) -> Iterator[str]:
        return iter(BUILT_INS)

    def __len__(self) -> int:
        return len(BUILT_INS)


BASES: Mapping[str, Profile] = _Bases()
"""The built-ins' profiles by name."""

# Validating these would slow the import.
_BY_THE_PROTOCOL = Profile.model_construct()
_BY_TRAITS = Profile.model_construct(output=TraitObserver)


def profile_of(provider: Provider) -> Profile:
    """The profile of its base, with each trait that the provider states in place of the base's."""
    if provider.base:
        profile = BASES[provider.base]
    else:
        profile = _BY_TRAITS if provider.traits else _BY_THE_PROTOCOL
    return laid_over(profile, provider.traits) if provider.traits else profile


def trust_of(provider: Provider, rights: Rights) -> Trust:
    if provider.trust_folder is None:
        name = profile_of(provider).trust_variable
        if name and provider.env.get(name, os.environ.get(name)) == "true":
            return "all"
        return "commands" if rights in ("write", "all") else "none"
    return "all" if provider.trust_folder else "none"


def unlisted_globs(provider: Provider) -> Sequence[str]:
    if provider.unlisted_models is not None:
        return provider.unlisted_models
    profile = profile_of(provider)
    env = {name: os.environ.get(name) for name in profile.endpoint_variables} | {**provider.env}
    on_endpoint = any(provider.base_url or env[name] for name in profile.endpoint_variables)
    takes_any = profile.takes_any_model or "model" in profile.option_variables
    if on_endpoint or (takes_any and not profile.package):  # a built-in's list is to be trusted
        return ("*",)
    return profile.unlisted_models
