"""What a provider offers, as it is saved: asking the provider for it, and its file."""

import hashlib
import json
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

import anyio
from pydantic import AwareDatetime, Field, ValidationError

from acp_bridge._api.bridge import Bridge
from acp_bridge._api.session import Session
from acp_bridge._model.errors import BridgeError
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import Choice, Offered, Option
from acp_bridge._model.values import Value
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.environment import own_variables
from acp_bridge._providers.folders import replace_file
from acp_bridge._providers.install import cache_directory
from acp_bridge._providers.launch import empty_directory, find_executable, secrets_of, usual_launch
from acp_bridge._version import __version__
from acp_bridge.events import Command, Commands

logger = logging.getLogger("acp_bridge")

NO_MODEL = "default"
"""Stands for whatever runs on a provider that does not name its model."""

# Some providers have hundreds of models, or restart for each. The rest are asked when chosen.
_WALK_SECONDS = 2


class Listing(Value):
    """One without models records that the provider could not be listed."""

    listed_at: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    models: tuple[Choice, ...] = ()
    default: str | None = None
    """The model that it starts on, if it says."""
    options: dict[str, tuple[Option, ...]] = Field(default_factory=dict)
    """Each model's other options, by its id, as far as they have been asked for."""
    commands: tuple[Command, ...] = ()


async def list_provider(bridge: Bridge, provider: Provider) -> Listing:
    """Start the provider, and set one model after another to see the options of each."""
    async with _started(bridge, provider, None) as session:
        offered = await session.offered()
        default = offered.model or None
        picker = offered.option("model")
        models = list(picker.choices if picker else ())
        first = default or NO_MODEL
        if first not in offered.models:
            models.insert(0, Choice(value=first, name=first))
        options = {first: other_options(offered)}
        with anyio.move_on_after(_WALK_SECONDS):
            for model in offered.models:
                if model == first:
                    continue
                try:
                    await session.set_model(model)
                except BridgeError as error:  # Whoever chooses it is given the same error.
                    logger.info("%s lists a model that it refuses: %s", provider.name, error)
                    continue
                if not session.has_live_session:  # The offer would be another model's.
                    break
                options[model] = other_options(await session.offered())
    announced = [event.commands async for event in session.events() if isinstance(event, Commands)]
    commands = announced[-1] if announced else ()
    return Listing(models=tuple(models), default=default, options=options, commands=commands)


async def list_options(bridge: Bridge, provider: Provider, model: str) -> tuple[Option, ...]:
    """Start the provider on one model. Raises if it refuses that."""
    async with _started(bridge, provider, model) as session:
        return other_options(await session.offered())


def other_options(offered: Offered) -> tuple[Option, ...]:
    picker = offered.option("model")
    return tuple(option for option in offered.options if option is not picker)


@asynccontextmanager
async def _started(bridge: Bridge, provider: Provider, model: str | None) -> AsyncIterator[Session]:
    """In an empty directory, since the listing is for every folder."""
    directory = await empty_directory(provider)
    session = await bridge.create_session(provider, cwd=directory, model=model)
    try:
        await session.start()
        yield session
    finally:
        await session.close()


def read_listing(directory: Path, provider: Provider) -> Listing | None:
    """It blocks. A file that is missing or damaged is only a list that has to be made again."""
    with suppress(OSError, ValidationError):
        return Listing.model_validate_json(_file_of(directory, provider).read_bytes())
    return None


def write_listing(directory: Path, provider: Provider, listing: Listing) -> None:
    """It blocks."""
    secrets = secrets_of(provider, usual_launch(provider, "."))
    text = secrets.mask(listing.model_dump_json())
    try:
        replace_file(_file_of(directory, provider), text.encode())
    except OSError as error:
        logger.warning("The models of %s are not saved: %s", provider.name, error)


def _file_of(directory: Path, provider: Provider) -> Path:
    """Named by a digest, so that an upgrade, a login or another address leads to a new list."""
    launch = usual_launch(provider, ".")
    env = dict(launch.env)
    executable = find_executable(provider, env, cache_directory())
    globs = ["HOME", *own_variables(provider), *provider.inherit_env, *provider.env]
    facts = [
        __version__,
        provider.model_dump_json(
            include={"name", "base", "auth_method", "unlisted_models", "traits"}
        ),
        launch.command,
        executable and [os.path.realpath(executable), os.path.getmtime(executable)],
        {name: env[name] for name in env if any(fnmatchcase(name, glob) for glob in globs)},
        [os.path.isfile(path) for path in profile_of(provider).footprint.login_files(env)],
    ]
    text = secrets_of(provider, launch).mask(json.dumps(facts, sort_keys=True))
    return directory / f"{hashlib.sha256(text.encode()).hexdigest()}.json"
