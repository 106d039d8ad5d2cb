"""`python -m conformance.install` puts the real CLIs and the checking tools in the cache."""

import sys

import anyio

from acp_bridge import BridgeError
from acp_bridge._providers.install import install
from acp_bridge._transport.watchdog import Watchdog
from conformance.versions import ACPX, CACHE, EVENTSOURCE, EVERY, SCHEMA


async def install_all():
    watchdog = Watchdog()
    for package in [*(cli.package for cli in EVERY), SCHEMA, ACPX, EVENTSOURCE]:
        print(await install(package, CACHE, watchdog, print))


if __name__ == "__main__":
    try:
        anyio.run(install_all)
    except BridgeError as error:
        sys.exit(str(error))
