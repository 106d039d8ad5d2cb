"""From a provider to the exact command and environment of its process."""

import json
import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import anyio
from anyio.to_thread import run_sync

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.provider import Provider
from acp_bridge._model.types import AgentInfo, Launch, OptionValue
from acp_bridge._providers.bases import profile_of, trust_of
from acp_bridge._providers.confinement import (
    Fence,
    choose_backend,
    fence_for,
    is_fake,
    is_to_be_confined,
)
from acp_bridge._providers.environment import environment, only_given_keys
from acp_bridge._providers.files import ConversationFiles
from acp_bridge._providers.folders import user_home
from acp_bridge._providers.install import cache_directory, install, installed
from acp_bridge._providers.mcp_servers import check_commands
from acp_bridge._providers.node import is_node_script, oldest_node, require_node
from acp_bridge._providers.retired import (
    PassedOverError,
    is_retired,
    refuse_retired_package,
    remember,
    says_it_is_retired,
    too_old,
    upgrade_step,
    version_of,
)
from acp_bridge._providers.setup import FolderQuery, Rights, Setup
from acp_bridge._sandbox.confine import Backend, Confined
from acp_bridge._sandbox.scope import Scope
from acp_bridge._transport.leftovers import Leftovers, pinned
from acp_bridge._transport.watchdog import Watchdog
from acp_bridge._util.descriptors import limit_reached
from acp_bridge._util.secrets import Secrets, secret_arguments, secrets_in
from acp_bridge._util.threads import off_loop


@dataclass(frozen=True)
class Plan:
    """A launch, and what it was shaped for."""

    provider: Provider
    launch: Launch
    setup: Setup
    direct: Launch | None = None
    """Behind a gateway, the launch that it took the place of, with the real keys."""
    scope: Scope | None = None
    """The directories that the process is for. A spare's are not where it starts."""
    is_wrapped: bool = False
    """Whether `around_process` put another program in front, which may be a sandbox itself."""
    confined: Confined | None = None
    """Once final, how the process is to be started in the sandbox."""
    notices: Sequence[str] = ()
    """Which program was passed over and, once final, what the sandbox does not hold."""
    leftovers: Leftovers | None = None
    """Once final, what has been put on the disk for the process."""

    @asynccontextmanager
    async def final(
        self, through: Callable[["Plan"], AbstractAsyncContextManager["Plan"]] = nullcontext
    ) -> AsyncIterator["Plan"]:
        """The plan to use, for as long as its process lives. `through` is its gateway."""
        stack = ExitStack()
        async with self._around_process() as wrapped, through(wrapped.checked()) as plan:
            try:
                with _preparing(self.provider):
                    final = await run_sync(_about_to_start, plan, stack)
                yield final
            finally:
                with anyio.CancelScope(shield=True):
                    await off_loop(stack.close)

    def fence(self) -> tuple[Fence | None, list[str]]:
        """How the launch would be confined, and the notices about that. Call it in a thread."""
        if not self.scope or (self.is_wrapped and not self.provider.sandbox):
            return None, []
        with _preparing(self.provider):
            return fence_for(self.provider, self.launch, self.setup, self.scope)

    async def refuse_if_retired(self, agent: AgentInfo | None) -> None:
        """`agent` is what the process has said of itself."""
        package = profile_of(self.provider).package
        if not (package and agent and says_it_is_retired(package, agent)):
            return
        message = f"{too_old(package, self.provider.name, agent.version)}. {upgrade_step(package)}"
        if self.provider.command or self.is_wrapped:
            raise BridgeError("unsupported", message)
        await run_sync(remember, self.launch.command[0], str(agent.version))
        raise PassedOverError("unsupported", message, retryable=True)

    def redirected(self, launch: Launch, url: str) -> "Plan":
        """Shaped again for a launch that leads to a gateway at `url`. Call it in a thread."""
        variable, before = profile_of(self.provider).base_url_variable, self.launch.env
        changed = {name for name, value in launch.env.items() if value != before.get(name)}
        # A token counts as the caller's only if the key that it stands for did.
        keys = {*profile_of(self.provider).key_variables}
        setup = replace(
            self.setup,
            base_url=url if variable in changed else self.setup.base_url,
            given=self.setup.given | (changed - keys),
            node=None,
        )
        return _shaped(replace(self, launch=launch, setup=setup, direct=self.launch), judge=False)

    @asynccontextmanager
    async def _around_process(self) -> AsyncIterator["Plan"]:
        around_process = self.provider.around_process
        if not around_process:
            yield self
            return
        manager = around_process(replace(self.launch, env=dict(self.launch.env)))
        if not isinstance(manager, AbstractAsyncContextManager):
            message = (
                "around_process must be an async context manager, unless under acp_bridge.sync."
            )
            raise BridgeError("invalid_argument", message)
        async with manager as launch:
            yield await self._taking_in(_runnable(launch))

    async def _taking_in(self, launch: Launch) -> "Plan":
        """Shapes again if `around_process` has supplied something that `shape` builds on."""
        profile, before = profile_of(self.provider), self.launch
        launch = replace(launch, env=only_given_keys(profile, before.env, launch.env))
        supplied = {name for name, value in launch.env.items() if value != before.env.get(name)}
        moved = launch.cwd != before.cwd or profile.home_variable in supplied
        other_keys = any(
            bool(launch.env.get(name)) != bool(before.env.get(name))
            for name in profile.key_variables
        )
        setup = replace(self.setup, given=(self.setup.given | supplied).intersection(launch.env))
        is_wrapped = launch.command[0] != before.command[0]
        plan = replace(self, launch=launch, setup=setup, is_wrapped=is_wrapped)
        if self.scope and (moved or "HOME" in supplied):
            scope = await run_sync(scope_of, launch, setup.additional_dirs, self.scope.hidden)
            plan = replace(plan, scope=scope)
        if not (moved or other_keys or profile.base_url_variable in supplied):
            return plan
        setup = replace(setup, node=None)  # the command may be a wrapper's by now
        return await run_sync(partial(_shaped, replace(plan, setup=setup), judge=moved))

    def _has_key(self, launch: Launch) -> bool:
        return any(launch.env.get(name) for name in profile_of(self.provider).key_variables)

    def checked(self) -> "Plan":
        profile = profile_of(self.provider)
        needs_key = profile.auth_methods.get(self.provider.auth_method or "") == "key"
        if needs_key and not self._has_key(self.launch):
            keys = " or ".join(profile.key_variables)
            message = f"{self.provider.name} is set to use a key and has none. Set {keys}."
            raise BridgeError("auth_required", message)
        return self


def _about_to_start(plan: Plan, stack: ExitStack) -> Plan:
    """The sandbox comes last, since it must know of all that the launch has been given."""
    launcher = profile_of(plan.provider).launch
    launch = stack.enter_context(launcher.lifetime(plan.launch, plan.setup))
    plan = replace(plan, launch=launch)
    fence, notices = plan.fence()
    # Any other command may run the agent, and so its servers, on another machine.
    is_local = fence or not (plan.provider.command or plan.is_wrapped or is_fake(launch.command))
    if is_local:
        notices += check_commands(plan.provider, launch)
    confined = stack.enter_context(fence.entered(launch)) if fence else None
    temporary, placeholders = confined.leftovers if confined else Leftovers()
    own = [pinned(path) for path in launcher.temporary_paths(launch, plan.setup)]
    leftovers = Leftovers([*temporary, *own], placeholders)
    return replace(plan, confined=confined, notices=[*plan.notices, *notices], leftovers=leftovers)


def scope_of(launch: Launch, additional_dirs: Sequence[str], hidden: Sequence[Path]) -> Scope:
    return Scope.of(launch.cwd, additional_dirs, user_home(launch.env), hidden)


def _runnable(launch: object) -> Launch:
    """What `around_process` yielded, held to the rules of a provider's own fields."""
    if not isinstance(launch, Launch):
        raise BridgeError("invalid_argument", "around_process must yield a Launch.")
    try:
        valid = Provider(name="around_process", command=launch.command, env=launch.env)
    except BridgeError as error:
        message = (
            f"around_process yielded a bad Launch. {error.message.replace('Provider', 'Launch')}"
        )
        raise BridgeError("invalid_argument", message) from None
    env = {name: value for name, value in valid.env.items() if value is not None}
    return replace(launch, command=valid.command or (), env=env)


async def plan_launch(
    provider: Provider,
    cwd: str,
    unlisted_model: str | None,
    *,
    rights: Rights = "read",
    granted: Sequence[str] = (),
    hidden: Sequence[Path] = (),
    options: Mapping[str, OptionValue] | None = None,
    additional_dirs: Sequence[str] = (),
    session_id: str | None = None,
    model: str | None = None,
    cost_cap: float | None = None,
    may_install: bool,
    watchdog: Watchdog,
    report: Callable[[str], None],
) -> Plan:
    """Finds the executable, installing it if need be."""
    profile = profile_of(provider)
    package = profile.package
    env, cache_dir = environment(provider), cache_directory()
    executable = await run_sync(find_executable, provider, env, cache_dir)
    retired = await run_sync(retired_on_path, provider, env)
    notices = []
    if package and executable and provider.command:  # It may be too old even to say so.
        await run_sync(refuse_retired_package, package, executable)
    if package and retired:
        instead = f"so it uses its own copy of {package.version}"
        notices.append(f"{retired}, {instead}. {upgrade_step(package)}")
    if not executable and package and provider.command is None:
        if retired and not may_install:
            message = f"{retired}. Installing is turned off. {upgrade_step(package)}"
            raise BridgeError("provider_not_installed", message)
        if not may_install:
            raise BridgeError(
                "provider_not_installed",
                f"{package.executable} is not on PATH, and installing is turned off. "
                f"Install it: npm install -g {package.name}@{package.version}",
            )
        executable = await install(package, cache_dir, watchdog, report)

    def plan() -> Plan:
        if not os.path.isdir(cwd):
            message = f"The session's directory {cwd} is gone. Restore it, or open with cwd=."
            raise BridgeError("invalid_argument", message, remedy="give_cwd")
        program, *arguments = provider.command or profile.command
        if not executable and not provider.around_process:  # which may run it elsewhere
            raise not_found(provider, program)
        node = None
        if executable and is_node_script(executable):
            oldest = oldest_node(executable) if package else 0
            node = require_node(provider.name, oldest, env.get("PATH"))
        setup = Setup(
            unlisted_model=unlisted_model,
            base_url=provider.base_url,
            auth_method=provider.auth_method,
            has_mcp_servers=bool(provider.mcp_servers),
            cache_dir=Path(env.get("ACP_BRIDGE_CACHE_DIR") or cache_dir),
            node=node,
            trust=trust_of(provider, rights),
            options=options or {},
            system_prompt=provider.system_prompt,
            given=_given_variables(provider).intersection(env),
            inherit_env=provider.inherit_env,
            needs_mcp_servers=not all(server.optional for server in provider.mcp_servers),
            stdio_servers=[server for server in provider.mcp_servers if server.command],
            additional_dirs=tuple(filter(os.path.isdir, additional_dirs)),
            model=model,
            rights=rights,
            to_be_confined=is_to_be_confined(provider, rights),
            granted=granted,
            cost_cap=cost_cap,
            traits=profile,
        )
        env.update(_choices_as_variables(setup))
        if node and package:
            env.setdefault("NODE_COMPILE_CACHE", str(setup.cache_dir / "node-compile-cache"))
        launch = Launch([executable or program, *arguments], env, cwd, session_id)
        scope = scope_of(launch, setup.additional_dirs, hidden)
        return _shaped(Plan(provider, launch, setup, scope=scope, notices=notices), judge=True)

    return await run_sync(plan)


def can_hold_writes(provider: Provider, cwd: str, additional_dirs: Sequence[str]) -> bool:
    """Whether a start under "write" would be confined. Call it in a thread."""
    env = environment(provider)
    scope = Scope.of(cwd, additional_dirs, user_home(env), ())
    executable = Path(find_executable(provider, env, cache_directory()) or os.devnull)
    return isinstance(choose_backend(provider, executable, scope, "write"), Backend)


async def empty_directory(provider: Provider) -> str:
    """For a process that has no session, and so no folder whose settings it should read."""
    path = Path(provider.env.get("ACP_BRIDGE_CACHE_DIR") or cache_directory(), "empty")
    with _preparing(provider):
        await run_sync(partial(path.mkdir, mode=0o700, parents=True, exist_ok=True))
        return str(await run_sync(path.resolve))


def _choices_as_variables(setup: Setup) -> dict[str, str]:
    traits = setup.traits
    asking = traits.asking_modes[:1] if "asking_modes" in traits.model_fields_set else ()
    chosen = {"mode": next(iter(asking), None), "model": setup.model, **setup.options}
    variables = {}
    for name, variable in traits.option_variables.items():
        value = chosen.get(name)
        if value is not None:
            variables[variable] = str(value).lower() if isinstance(value, bool) else value
    return variables


def _given_variables(provider: Provider) -> frozenset[str]:
    profile = profile_of(provider)
    fields = (
        (profile.base_url_variable, provider.base_url),
        (profile.home_variable, provider.home),
    )
    pairs = (*provider.env.items(), *fields)
    return frozenset(name for name, value in pairs if name and value is not None)


def usual_launch(provider: Provider, cwd: str) -> Launch:
    """Enough to find the provider's files without a process, unless `around_process` moves them."""
    return Launch(provider.command or profile_of(provider).command, environment(provider), cwd)


def files_of(plan: Plan, conversation: str) -> ConversationFiles | None:
    """A conversation in the home of a process, if it is known how the agent keeps one."""
    kind = profile_of(plan.provider).files
    return kind(plan.launch, conversation) if kind else None


def find_executable(provider: Provider, env: dict[str, str], cache_dir: Path) -> str | None:
    """An installed binary first, unless it is retired, and then our cache."""
    package, found = profile_of(provider).package, _on_path(provider, env)
    if found and not retired_on_path(provider, env):
        return found
    if package and provider.command is None:
        return installed(package, cache_dir)
    return None


def retired_on_path(provider: Provider, env: dict[str, str]) -> str | None:
    """Why the program on PATH is passed over, if it is. One given as the command never is."""
    package = profile_of(provider).package
    if not (package and package.oldest) or provider.command:
        return None
    found = _on_path(provider, env)
    version = version_of(package, found) if found else None
    return too_old(package, str(found), version) if is_retired(package, version) else None


def _on_path(provider: Provider, env: dict[str, str]) -> str | None:
    """`which` also resolves Windows' .cmd shims."""
    program = os.path.expanduser((provider.command or profile_of(provider).command)[0])
    found = shutil.which(program, path=env.get("PATH"))
    return os.path.abspath(found) if found else None


def _shaped(plan: Plan, *, judge: bool) -> Plan:
    provider, launch, setup = plan.provider, plan.launch, plan.setup
    profile = profile_of(provider)
    with _preparing(provider):
        home = launch.env.get(profile.home_variable or "")
        if provider.home and home:
            Path(home).mkdir(mode=0o700, parents=True, exist_ok=True)
        if judge and profile.folder:
            query = FolderQuery(
                launch.env,
                Path(launch.cwd),
                setup.trust,
                setup.granted,
                profile.key_variables,
                setup.additional_dirs,
            )
            setup = replace(setup, folder=profile.folder.judge(query))
        return replace(plan, launch=profile.launch.shape(launch, setup), setup=setup)


@contextmanager
def _preparing(provider: Provider) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = (
            f"Cannot prepare {provider.name}: {error}. Check its home and the cache directory."
        )
        raise limit_reached(error) or BridgeError("provider_error", message) from error


def not_found(provider: Provider, program: str, cause: str = "not found") -> BridgeError:
    return BridgeError(
        "provider_not_installed",
        f"Cannot run {quote(program)} for {provider.name}: {cause}. "
        "Install it, or give its full path in the provider's command.",
    )


def secrets_of(provider: Provider, *launches: Launch) -> Secrets:
    found = [*secrets_in({"url": provider.base_url})]
    found += secret_arguments([json.dumps(provider.session_meta)])
    for launch in launches:
        found += [*secrets_in(launch.env), *secret_arguments(launch.command)]
    for server in provider.mcp_servers:
        found += [*secrets_in({**server.env, **server.headers, "url": server.url})]
        found += secret_arguments(["", *server.args])
    return Secrets(found)
