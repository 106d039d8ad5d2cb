"""The variables that a child is given: a known set, and what the caller names."""

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from acp_bridge._model.provider import Provider
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.folders import is_on
from acp_bridge._providers.profile import Profile

_BASICS = "HOME LANG LANGUAGE LC_* LOGNAME PATH SHELL TERM TMPDIR TZ USER XDG_*"
_KEYRING = "DBUS_SESSION_BUS_ADDRESS"
_PROXIES = "ALL_PROXY HTTP_PROXY HTTPS_PROXY NO_PROXY all_proxy http_proxy https_proxy no_proxy"
_CERTIFICATES = (
    "CURL_CA_BUNDLE GIT_SSL_CAINFO NIX_SSL_CERT_FILE REQUESTS_CA_BUNDLE SSL_CERT_DIR SSL_CERT_FILE"
)
_NODE = "NODE_EXTRA_CA_CERTS NODE_USE_ENV_PROXY NODE_USE_SYSTEM_CA"
_LOADER = "NIX_LD NIX_LD_LIBRARY_PATH"  # NixOS starts no downloaded binary without them
_OPT_OUTS = "DO_NOT_TRACK OTEL_SDK_DISABLED"
_WINDOWS = "APPDATA COMSPEC LOCALAPPDATA PATHEXT PROGRAMFILES SYSTEM* TEMP TMP USERNAME USERPROFILE"
_ALWAYS = f"{_BASICS} {_KEYRING} {_PROXIES} {_CERTIFICATES} {_NODE} {_LOADER} {_OPT_OUTS}".split()
if os.name == "nt":
    _ALWAYS += _WINDOWS.split()


def inherited(globs: Sequence[str]) -> dict[str, str]:
    wanted = [*_ALWAYS, *globs]
    return {
        name: value
        for name, value in os.environ.items()
        if any(fnmatchcase(name, glob) for glob in wanted)
    }


def own_variables(provider: Provider) -> list[str]:
    """Globs for the host's variables that this agent reads."""
    named: Sequence[str | None] = ()
    traits = provider.traits
    if traits:
        named = (*traits.key_variables, traits.home_variable, traits.base_url_variable)
    return [*profile_of(provider).variables, *filter(None, named)]


def environment(provider: Provider) -> dict[str, str]:
    profile = profile_of(provider)
    env: dict[str, str | None] = {**inherited([*own_variables(provider), *provider.inherit_env])}
    for switch, needed in profile.switches.items():
        if is_on(provider.env.get(switch, env.get(switch))):
            env |= inherited(needed)
    if any(provider.env.get(name) for name in _keys(profile)):
        env |= dict.fromkeys(_keys(profile))
    env |= provider.env
    if provider.home and profile.home_variable:
        env[profile.home_variable] = os.path.abspath(os.path.expanduser(provider.home))
    if provider.base_url and profile.base_url_variable:
        env[profile.base_url_variable] = provider.base_url
    if profile.auth_methods.get(provider.auth_method or "") == "login":
        env |= dict.fromkeys(profile.key_variables)  # a key would win over the login
    return {name: value for name, value in env.items() if value is not None}


def has_proxy(env: Mapping[str, str]) -> bool:
    return any(env.get(name) for name in _PROXIES.split() if name.lower() != "no_proxy")


def loopback_exemption(env: Mapping[str, str]) -> dict[str, str]:
    """The variables without which a CLI would send even loopback traffic to a proxy."""
    exempt = env.get("no_proxy") or env.get("NO_PROXY")
    exempt = exempt if exempt == "*" else ",".join(filter(None, (exempt, "127.0.0.1")))
    return {"no_proxy": exempt, "NO_PROXY": exempt}


def only_given_keys(
    profile: Profile, before: Mapping[str, str], after: Mapping[str, str]
) -> dict[str, str]:
    """`after`, without the keys that it kept from `before` if it has a new one."""
    keys = {name for name in _keys(profile) if after.get(name)}
    kept = {name for name in keys if after[name] == before.get(name)}
    return {name: value for name, value in after.items() if keys == kept or name not in kept}


def _keys(profile: Profile) -> list[str]:
    """The variables whose value is itself sent to the API, unlike a switch or a file's path."""
    tokens = [name for name in profile.login_variables if name.endswith(("_KEY", "_TOKEN"))]
    return [*profile.key_variables, *tokens]
