"""The options, and the fixtures for the real CLIs. A test that uses one is marked `real`."""

import shlex
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from acp_bridge import BridgeError, Provider, Sandbox
from acp_bridge._providers.install import installed
from acp_bridge._providers.node import require_node
from acp_bridge.testing._rig import APIS
from acp_bridge.testing._subject import Subject
from conformance import table
from conformance.versions import ALL, CACHE, CURRENT, EVERY, OTHERS, Cli
from tests.postgres import postgres, postgres_url  # noqa: F401

_AGENT = pytest.StashKey()
_SCENARIOS = "test_scenarios.py::test_real_cli"


def pytest_addoption(parser):
    add = parser.getgroup("conformance").addoption
    add("--require-real", action="store_true", help="fail the tests that lack a real CLI or tool")
    add("--write-table", action="store_true", help="put the outcomes in the manual")
    add("--agent", metavar="COMMAND", help="run the scenarios on this agent, and nothing else")
    add("--agent-base", metavar="NAME", help="the built-in provider that the agent is a build of")
    add("--agent-api", choices=list(APIS), help="the model API that the agent calls")
    add(
        "--agent-env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable for the agent; {url} and {key} stand for the stub's",
    )
    add(
        "--agent-file",
        action="append",
        default=[],
        metavar="PATH=TEMPLATE",
        help="a file for the agent's home, with the same placeholders",
    )
    add("--agent-model", action="append", default=[], metavar="ID", help="a model to try")


def pytest_configure(config):
    config.addinivalue_line("markers", "real: needs what `python -m conformance.install` fetches")
    config.addinivalue_line("markers", "unpinned: no scenario, and on the oldest or newest version")
    option = config.option
    if option.agent is not None:
        try:
            command = shlex.split(option.agent)
            provider = Provider(name="agent", base=option.agent_base, command=command)
            config.stash[_AGENT] = Subject.of(
                provider,
                option.agent_api,
                option.agent_env,
                files=option.agent_file,
                models=option.agent_model,
            )
        except (BridgeError, ValueError) as error:
            raise pytest.UsageError(f"--agent: {error}") from None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def uses(item, fixture):
        return item.path.is_relative_to(Path(__file__).parent) and fixture in item.fixturenames

    items[:] = [item for item in items if uses(item, "agent") == (_AGENT in config.stash)]
    for item in items:
        if uses(item, "require"):
            item.add_marker("real")
            is_unpinned = any(cli.id in item.name for cli in ALL if cli not in CURRENT)
            if is_unpinned and _SCENARIOS not in item.nodeid:
                item.add_marker("unpinned")


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--write-table") and not hasattr(config, "workerinput"):
        reports = [r for kind in terminalreporter.stats.values() for r in kind]
        noted = [pair for report in reports for pair in getattr(report, "user_properties", ())]

        def cells(kind):
            return {(cell[0], cell[1]): cell[2] for key, cell in noted if key == kind}

        table.write(cells("cell"), cells("why"))
        if habits := cells("habit"):
            table.write_habits(habits)
        terminalreporter.write_line(f"Wrote the table in {table.PAGE}.")


@pytest.fixture
def agent(request):
    return request.config.stash[_AGENT]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def private_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("ACP_BRIDGE_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("ACP_BRIDGE_NO_INSTALL", "1")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def unconfined(monkeypatch):
    """For tests of what the CLI is kept from trying. A sandbox would hide that it had tried."""
    rig = Cli.rig
    monkeypatch.setattr(Cli, "rig", lambda cli, **fields: rig(cli, sandbox=False, **fields))


@pytest.fixture
def writable_folder(monkeypatch):
    """As `unconfined`, for tests that must also show what reaches a confined CLI."""
    usual = Cli.rig

    @contextmanager
    def rig(cli, **fields):
        with usual(cli, **fields) as made:
            sandbox = {"sandbox": Sandbox(write=[made.cwd])}
            yield replace(made, provider=made.provider.model_copy(update=sandbox))

    monkeypatch.setattr(Cli, "rig", rig)


def is_sealed():
    return [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


def obstacle_to(package):
    """Why this package cannot be used here, with the fix; None if it can."""
    if not installed(package, CACHE):
        return f"{package.name}@{package.version} is missing: run `python -m conformance.install`."
    if not package.executable:
        return None
    if not is_sealed():
        return (
            "Real CLIs run only with loopback as the sole network: run "
            f"`.ci/sealed ACP_BRIDGE_CACHE_DIR={CACHE} python -m pytest conformance -m real`."
        )
    try:
        require_node(package.name, package.node, None)
    except BridgeError as error:
        return str(error)
    return None


@pytest.fixture
def require(request):
    """`require(package)` is the package's path. Without it the test is skipped, or in CI fails."""

    def check(package):
        if obstacle := obstacle_to(package):
            if request.config.getoption("--require-real"):
                pytest.fail(obstacle, pytrace=False)
            pytest.skip(obstacle)
        return installed(package, CACHE)

    return check


@pytest.fixture(params=ALL, ids=lambda cli: cli.id)
def cli(request, require):
    """The pinned, oldest and newest of the first three.

    `with cli.rig(**overrides) as rig` makes it ready.
    """
    require(request.param.package)
    return request.param


@pytest.fixture(params=CURRENT, ids=lambda cli: cli.id)
def current_cli(request, require):
    """Each of the three versions that the bridge installs."""
    require(request.param.package)
    return request.param


@pytest.fixture(params=OTHERS, ids=lambda cli: cli.id)
def other_cli(request, require):
    """Each of the four built-ins that have no look-alike."""
    require(request.param.package)
    return request.param


@pytest.fixture(params=EVERY, ids=lambda cli: cli.id)
def any_cli(request, require):
    require(request.param.package)
    return request.param


@pytest.fixture
def find_cli(require):
    """`find_cli("claude")` is the pinned version; `find_cli("claude-0.63")` is that one."""

    def find(name):
        [cli, *_] = [cli for cli in EVERY if name in (cli.name, cli.id)]
        require(cli.package)
        return cli

    return find
