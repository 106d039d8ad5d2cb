"""`acp-bridge doctor` and `providers`. They read files, and try Node and bubblewrap."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import click

from acp_bridge._acp.agent import parse_version
from acp_bridge._cli import config, output
from acp_bridge._cli.failures import NOT_READY
from acp_bridge._cli.options import (
    Settings,
    common_options,
    complete_provider,
    install_option,
    json_option,
    sandbox_options,
    trust_option,
)
from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._providers import node
from acp_bridge._providers.bases import BASES, profile_of, trust_of
from acp_bridge._providers.confinement import (
    added_paths,
    choose_backend,
    is_exempt,
)
from acp_bridge._providers.environment import environment
from acp_bridge._providers.folders import user_home
from acp_bridge._providers.install import cache_directory, may_install
from acp_bridge._providers.launch import find_executable, retired_on_path
from acp_bridge._providers.profile import Package, Profile
from acp_bridge._providers.retired import is_retired, too_old, upgrade_step, version_of
from acp_bridge._providers.setup import FolderQuery
from acp_bridge._sandbox import confine
from acp_bridge._sandbox.scope import Scope
from acp_bridge._store import state_directory

_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "problem"]
    detail: str
    fix: str | None = None


@click.command(short_help="Check Node, the agents, their logins and this folder.")
@click.argument("names", metavar="[PROVIDER]...", nargs=-1, shell_complete=complete_provider)
@trust_option
@sandbox_options
@json_option
@install_option
@common_options
@click.pass_obj
def doctor(settings: Settings, names: tuple[str, ...]) -> None:
    """Check Node, each agent's program, login and sandbox, and this folder's own settings.

    Installs nothing, starts no agent and shows no secret. Without PROVIDER, checks claude,
    codex, gemini, the other built-in ones that are installed, and those in the config file.
    """
    real = [name for name, profile in BASES.items() if profile.package and _is_expected(name)]
    everyone = [*real, *(provider.name for provider in settings.config.providers)]
    chosen = [settings.provider(name) for name in dict.fromkeys(names or everyone)]
    settings.bridge()  # refuses bad settings
    installs = may_install(not settings.no_install)
    hidden = [state_directory(settings.state_dir), config.locate(settings.config_file)]
    examined = {provider.name: list(_examine(provider, installs, hidden)) for provider in chosen}
    everything = [finding for findings in examined.values() for finding in findings]
    if not settings.json:
        absent = "" if settings.config.path else " (absent)"
        output.say(f"config file: {config.locate(settings.config_file)}{absent}")
        place = "PostgreSQL" if settings.store_url else state_directory(settings.state_dir)
        output.say(f"sessions: {place}")
        is_plain = all(finding.check != "folder" for finding in everything)
        remark = " (nothing is kept out)" if is_plain else ""
        output.say(f"folder: {Path.cwd()}{remark}")
    for name, findings in examined.items():
        if settings.json:
            for finding in findings:
                output.print_json({"provider": name, **finding._asdict()})
        else:
            _show(name, findings)
    if any(finding.status == "problem" for finding in everything):
        raise click.exceptions.Exit(NOT_READY)


@click.command(short_help="List the providers, and whether each is installed and logged in.")
@click.option("--all", "with_fakes", is_flag=True, help="Also the fakes, which need no account.")
@json_option
@common_options
@click.pass_obj
def providers(settings: Settings, with_fakes: bool) -> None:
    """List the built-in providers and those in the config file.

    Installs nothing and starts nothing. "Logged in" means that a key or a login was found, not
    that it is valid. A version that is too old to be run does not count as installed.
    """
    built_in = [name for name, profile in BASES.items() if profile.package or with_fakes]
    names = dict.fromkeys([*built_in, *(provider.name for provider in settings.config.providers)])
    entries = [_entry(settings.provider(name)) for name in names]
    if settings.json:
        for entry in entries:
            output.print_json(entry)
        return
    words: dict[object, output.Cell] = {True: ("yes", "green"), False: ("no", "yellow"), None: "-"}
    rows = (
        [e["name"], e["base"] or "-", words[e["installed"]], words[e["logged_in"]]] for e in entries
    )
    output.print_table(["provider", "base", "installed", "logged in"], rows)


def _entry(provider: Provider) -> dict[str, Any]:
    """`logged_in` is None if the agent is not installed, needs no login, or may have one unseen."""
    profile, env = profile_of(provider), environment(provider)
    login = _login(provider, env).status if profile.package or profile.key_variables else None
    is_missing = login == "problem" and profile.package
    executable = find_executable(provider, env, cache_directory())
    if executable and profile.package:
        is_usable = not is_retired(profile.package, version_of(profile.package, executable))
    else:
        is_usable = bool(executable)
    logged_in = None
    if is_usable and login == "ok":  # A key alone says nothing, as several agents read the same.
        logged_in = True
    elif is_usable and is_missing:
        logged_in = False
    return {
        "name": provider.name,
        "base": provider.base,
        "installed": is_usable,
        "logged_in": logged_in,
    }


def is_ready(provider: Provider) -> bool:
    """Whether it is installed, and is not known to lack a key or a login."""
    entry = _entry(provider)
    return entry["installed"] and entry["logged_in"] is not False


def _is_expected(name: str) -> bool:
    """Few users have all the built-ins, and the lack of a further one is no problem."""
    provider = Provider(name=name)
    return profile_of(provider).always_checked or _entry(provider)["installed"]


def _show(name: str, findings: list[Finding]) -> None:
    """Not a table: its folding would break the paths and commands that are here to be copied."""
    output.say(f"\n{name}")
    for check, status, detail, fix in findings:
        label = output.paint(f"{status:8}", _COLOURS[status])
        output.write(f"  {label} {check:8} {output.one_line(detail)}\n")
        if fix:
            output.say(f"{'':11}{'fix:':8} {fix}")


def _examine(provider: Provider, installs: bool, hidden: Sequence[Path]) -> Iterator[Finding]:
    profile, env, cache = profile_of(provider), environment(provider), cache_directory()
    package, executable = profile.package, find_executable(provider, env, cache)
    retired = retired_on_path(provider, env)
    if package and retired:
        yield Finding("cli", "warning", f"{retired}, so it is passed over", upgrade_step(package))
    if executable:
        if node.is_node_script(executable):
            yield _node(provider.name, node.oldest_node(executable) if package else 0, env)
        place = "in the cache" if executable.startswith(f"{cache}{os.sep}") else "on PATH"
        searched = package and provider.command is None
        yield Finding("cli", "ok", f"{executable}, {place}" if searched else executable)
        if package:
            yield _version(profile, package, executable)
    elif package and provider.command is None:
        yield _node(provider.name, package.node, os.environ)
        yield _missing(package, installs, is_passed_over=bool(retired))
    else:
        fix = "Install it, or give its full path in the provider's command."
        program = (provider.command or profile.command)[0]
        yield Finding("cli", "problem", f"{quote(program)} was not found", fix)
    if package:
        yield _login(provider, env)
    yield from _folder(provider, env)
    if executable:
        yield from _sandbox(provider, env, executable, hidden)


def _sandbox(
    provider: Provider, env: Mapping[str, str], executable: str, hidden: Sequence[Path]
) -> Iterator[Finding]:
    """What would hold a run in the current directory."""
    if is_exempt(provider):
        if provider.sandbox is False:
            yield Finding("sandbox", "warning", "turned off, so only the agent's own rules hold")
        return
    scope = Scope.of(os.getcwd(), (), user_home(env), hidden)
    backend = choose_backend(provider, Path(executable), scope, "read")
    if isinstance(backend, str):
        yield Finding("sandbox", "problem" if provider.sandbox else "warning", f"none. {backend}")
        return
    if backend.bwrap:
        yield Finding("sandbox", "ok", f"bubblewrap at {backend.bwrap}")
    else:
        detail = "Landlock, which cannot protect .git/hooks or settings in a writable folder"
        yield Finding("sandbox", "ok", detail)
    for gap in confine.gaps(backend, scope, added_paths(provider)):
        yield Finding("sandbox", "warning", gap)


def _folder(provider: Provider, env: Mapping[str, str]) -> Iterator[Finding]:
    """What a run in the current directory would do with that folder's own settings."""
    profile, trust = profile_of(provider), trust_of(provider, "read")
    if not profile.folder:
        return
    query = FolderQuery(env, Path.cwd(), trust, key_variables=profile.key_variables)
    try:
        folder = profile.folder.judge(query)
    except BridgeError as error:
        yield Finding("folder", "problem", error.message)
        return
    if folder.kept_out:
        detail = f"a run keeps out the settings in {', '.join(map(str, folder.kept_out))}"
        fix = "If you trust the folder, pass --trust-folder, or set trust_folder in the config."
        yield Finding("folder", "warning", detail, fix)
    elif trust == "all":
        yield Finding("folder", "ok", "trusted, so a run applies its settings")
    for warning in folder.warnings:
        yield Finding("folder", "warning", warning)


def _node(user: str, oldest: int, env: Mapping[str, str]) -> Finding:
    try:
        path = node.require_node(user, oldest, env.get("PATH"))
    except BridgeError as error:
        detail, _, fix = error.message.rpartition(". ")
        return Finding("node", "problem", detail, fix)
    version = node.node_version(path)
    if not version:
        return Finding(
            "node", "problem", f"{path} does not state its version", "Reinstall Node.js."
        )
    return Finding("node", "ok", f"{'.'.join(map(str, version))} at {path}")


def _missing(package: Package, installs: bool, *, is_passed_over: bool) -> Finding:
    absent, fix = f"{package.executable} is not on PATH or in the cache", _install_command(package)
    if is_passed_over:
        absent, fix = "the pinned version is not in the cache", upgrade_step(package)
    if not installs:
        return Finding("cli", "problem", f"{absent}, and installing is turned off", fix)
    if not shutil.which("npm"):
        return Finding(
            "cli", "problem", f"{absent}, and npm is missing", f"Install npm, then: {fix}"
        )
    return Finding("cli", "warning", f"{absent}; the first run installs it", fix)


def _version(profile: Profile, package: Package, executable: str) -> Finding:
    version = version_of(package, executable)
    if version == package.version:
        return Finding("version", "ok", f"{version}, the pinned version")
    if is_retired(package, version):
        return Finding("version", "problem", too_old(package, "it", version), upgrade_step(package))
    detail = f"{version or 'unknown'}; the pinned version is {package.version}"
    oldest, newest = map(parse_version, profile.tested or (package.version, package.version))
    if oldest <= parse_version(version) <= newest:
        return Finding("version", "ok", detail)
    fix = f"Test it with `acp-bridge verify`, or run: {_install_command(package)}"
    return Finding("version", "warning", detail, fix)


def _login(provider: Provider, env: dict[str, str]) -> Finding:
    """Whether there is a credential. Only a request to the model could show that it is valid."""
    profile = profile_of(provider)
    method = profile.auth_methods.get(provider.auth_method or "")
    logins = () if method == "key" else profile.login_variables
    for name in (*profile.key_variables, *logins):
        if env.get(name):
            return Finding("login", "ok", f"{name} is set")
    if method == "key":
        fix = f"Set {' or '.join(profile.key_variables)}."
        return Finding("login", "problem", "auth_method asks for a key, and none is set", fix)
    for path in profile.footprint.login_files(env):
        if os.path.isfile(path):
            return Finding("login", "ok", f"{path} exists")
    if profile.footprint.keeps_login_in_keychain():
        detail = "no key is set; a login would be in the Keychain, which is not looked at"
        return Finding("login", "warning", detail, f"If a run is refused: {profile.login_hint}")
    detail = "no key and no login file; a login in the system's keyring would not show here"
    may_need_none = method == "other" or env.get(profile.base_url_variable or "")
    return Finding("login", "warning" if may_need_none else "problem", detail, profile.login_hint)


def _install_command(package: Package) -> str:
    return f"npm install -g {package.name}@{package.version}"
