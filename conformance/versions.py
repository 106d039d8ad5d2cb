"""The real CLIs that the project is tested against, and the tools that check it."""

from dataclasses import dataclass, replace

from acp_bridge import Provider
from acp_bridge._providers.bases import BASES
from acp_bridge._providers.install import cache_directory, installed
from acp_bridge._providers.profile import Package
from acp_bridge.testing import rig
from fake_providers._profiles import VERSIONS

CACHE = cache_directory()
# One compile cache for all tests saves gemini a third of each start.
SHARED_ENV = {
    "NODE_COMPILE_CACHE": str(CACHE / "node-compile-cache"),
    "COPILOT_PKG_CACHE_HOME": str(CACHE / "copilot-unpacked"),  # or it unpacks itself in each home
}


@dataclass(frozen=True)
class Cli:
    name: str
    package: Package

    @property
    def version(self):
        return tuple(map(int, self.package.version.split(".")))

    @property
    def id(self):
        return f"{self.name}-{self.package.version.removesuffix('.0')}"

    @property
    def executable(self):
        return installed(self.package, CACHE)

    @property
    def provider(self):
        command = [self.executable, *BASES[self.name].command[1:]]
        return Provider(name=self.name, base=self.name, command=command)

    def rig(self, **overrides):
        return rig(self.provider, env=SHARED_ENV | overrides.pop("env", {}), **overrides)


def _version(name, version):
    return Cli(name, replace(BASES[name].package, version=version))


def _supported(name):
    """The pinned version, and then the oldest and the newest, where those are others."""
    versions = dict.fromkeys([BASES[name].package.version, *BASES[name].tested])
    return [_version(name, version) for version in versions]


CURRENT = [Cli(name, BASES[name].package) for name in ("claude", "codex", "gemini")]
ALL = [version for cli in CURRENT for version in _supported(cli.name)]
WITH_LOOK_ALIKE = [cli for cli in ALL if cli.package.version in VERSIONS[f"fake-{cli.name}"]]
# These have no look-alike, and one version each.
OTHERS = [Cli(name, BASES[name].package) for name in ("opencode", "copilot", "qwen", "kimi")]
EVERY = [*ALL, *OTHERS]
SCHEMA = Package("@agentclientprotocol/sdk", "2.12.1", "", node=18)
ACPX = Package("acpx", "0.19.1", "acpx", node=22)
EVENTSOURCE = Package("eventsource", "5.1.7", "", node=22)
