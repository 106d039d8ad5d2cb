"""The variables that a child is given: a known set, and what the caller names."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase

from acp_bridge._providers.provider import Provider, quirks_of

_BASICS = "HOME LANG LANGUAGE LC_* LOGNAME PATH SHELL TERM TMPDIR TZ USER XDG_*"
_KEYRING = "DBUS_SESSION_BUS_ADDRESS"
_PROXIES = "ALL_PROXY HTTP_PROXY HTTPS_PROXY NO_PROXY all_proxy http_proxy https_proxy no_proxy"
_CERTIFICATES = "CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE SSL_CERT_DIR SSL_CERT_FILE"
_WINDOWS = "APPDATA COMSPEC LOCALAPPDATA PATHEXT PROGRAMFILES SYSTEM* TEMP TMP USERNAME USERPROFILE"
_ALWAYS = f"{_BASICS} {_KEYRING} {_PROXIES} {_CERTIFICATES} {_WINDOWS * (os.name == 'nt')}".split()


def inherited(globs: Sequence[str]) -> dict[str, str]:
    wanted = [*_ALWAYS, *globs]
    return {
        name: value
        for name, value in os.environ.items()
        if any(fnmatchcase(name, glob) for glob in wanted)
    }


def environment(provider: Provider) -> dict[str, str]:
    quirks = quirks_of(provider)
    env: dict[str, str | None] = {
        **inherited([*quirks.variables, *provider.inherit_env]),
        **provider.env,
    }
    if provider.home and quirks.home_variable:
        env[quirks.home_variable] = os.path.abspath(os.path.expanduser(provider.home))
    if provider.base_url and quirks.base_url_variable:
        env[quirks.base_url_variable] = provider.base_url
    if quirks.auth_methods.get(provider.auth_method or "") == "login":
        env |= dict.fromkeys(quirks.key_variables)  # a key would win over the login
    return {name: value for name, value in env.items() if value is not None}
