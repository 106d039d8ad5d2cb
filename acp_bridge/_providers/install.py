"""Fetching a missing provider with npm. Hosts that race to do so share one install."""

import os
import platform
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream
from anyio.to_thread import run_sync

from acp_bridge._model.errors import BridgeError
from acp_bridge._model.types import Launch
from acp_bridge._providers.environment import inherited
from acp_bridge._providers.node import require_node
from acp_bridge._providers.profile import Package
from acp_bridge._transport.process import spawn
from acp_bridge._transport.watchdog import Watchdog
from acp_bridge._util.locks import lock, open_lock
from acp_bridge._util.secrets import Secrets, secrets_in

_INSTALL_SECONDS = 900
_TAIL_CHARS = 2000


def cache_directory() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("ACP_BRIDGE_CACHE_DIR") or user_cache_path("acp-bridge")).absolute()


def may_install(wanted: bool) -> bool:
    return wanted and os.environ.get("ACP_BRIDGE_NO_INSTALL", "0") in ("", "0")


def installed(package: Package, cache_dir: Path) -> str | None:
    """The executable if the package is in the cache, or its directory if it names none."""
    modules = _prefix(package, cache_dir) / "node_modules"
    if package.binary:
        return _best_build(modules, package.binary)
    if package.executable:
        return shutil.which(package.executable, path=modules / ".bin")
    return str(modules / package.name) if (modules / package.name).is_dir() else None


async def install(
    package: Package, cache_dir: Path, watchdog: Watchdog, report: Callable[[str], None]
) -> str:
    """The package's executable. `report` is told of the progress."""
    prefix, spec = _prefix(package, cache_dir), f"{package.name}@{package.version}"
    await run_sync(require_node, package.name, package.node, None)
    try:
        with anyio.fail_after(_INSTALL_SECONDS):
            await run_sync(partial(prefix.parent.mkdir, parents=True, exist_ok=True))
            with await run_sync(open_lock, prefix.with_name(f"{prefix.name}.lock")) as file:
                if not lock(file, wait=False):
                    report(f"Waiting for another install of {spec}.")
                    await run_sync(partial(lock, file, wait=True), abandon_on_cancel=True)
                if not await run_sync(installed, package, cache_dir):
                    report(f"Installing {spec} into {prefix}. This happens once.")
                    await _npm_install(spec, package.scripts, prefix, watchdog)
                    report(f"Installed {spec}.")
    except TimeoutError:
        raise _failed(spec, f"it took more than {_INSTALL_SECONDS} s") from None
    except OSError as error:
        raise _failed(spec, str(error)) from error
    executable = await run_sync(installed, package, cache_dir)
    if executable:
        return executable
    raise _failed(spec, f"it has no {package.executable}")


async def _npm_install(spec: str, scripts: bool, prefix: Path, watchdog: Watchdog) -> None:
    npm = await run_sync(shutil.which, "npm")
    if not npm:
        raise _failed(spec, "npm is not on PATH")
    # Built aside and renamed, so that an interrupted install is never taken for a whole one.
    draft = prefix.with_name(f"{prefix.name}.partial")
    for stale in (draft, prefix):
        await run_sync(partial(shutil.rmtree, stale, ignore_errors=True))
    await run_sync(draft.mkdir)
    env = inherited(["npm_config_*", "NPM_CONFIG_*", "NPM_TOKEN", "NODE_AUTH_TOKEN"])
    flags = ["--no-audit", "--no-fund", *([] if scripts else ["--ignore-scripts"])]
    command = [npm, "install", "--prefix", str(draft), *flags, spec]
    output: list[bytes] = []

    async def collect(stream: ByteReceiveStream) -> None:
        output.extend([data async for data in stream])

    async with spawn(Launch(command, env, str(draft)), watchdog) as child:
        await child.stdin.aclose()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(collect, child.stdout)
            tasks.start_soon(collect, child.stderr)
            status = await child.wait()
            await child.end()
    if status:
        said = Secrets(secrets_in(env)).mask(b"".join(output).decode(errors="replace"))
        raise _failed(spec, f"npm ended with {child.exit_status}:\n{said[-_TAIL_CHARS:].strip()}")
    await run_sync(draft.rename, prefix)


def _best_build(modules: Path, glob: str) -> str | None:
    """npm may install them for both C libraries. `-baseline`, for any processor, sorts first."""
    wants_musl = platform.libc_ver()[0] != "glibc"

    def rank(path: Path) -> tuple[bool, str]:
        return ("musl" in str(path.relative_to(modules))) != wants_musl, str(path)

    return next(map(str, sorted(modules.glob(glob), key=rank)), None)


def _prefix(package: Package, cache_dir: Path) -> Path:
    name = package.name.lstrip("@").replace("/", "-")
    return cache_dir / "npm" / f"{name}-{package.version}"


def _failed(spec: str, cause: str) -> BridgeError:
    return BridgeError(
        "provider_not_installed",
        f"Could not install {spec}: {cause}\nInstall it yourself: npm install -g {spec}",
        retryable=True,
    )
