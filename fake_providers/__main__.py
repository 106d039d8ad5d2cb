"""Start a fake agent on standard input and output."""

import os
import sys

from . import _profiles
from ._home import Home, default_home
from ._script import ScriptError, ScriptFile
from ._server import Server
from ._wire import Wire

USAGE = f"""usage: python -m fake_providers PROFILE [--version V] [--script FILE]

PROFILE is one of {", ".join(_profiles.VERSIONS)}.
Sessions, the record and script.json are in $FAKE_PROVIDER_HOME."""


def flag(args: list[str], name: str) -> str | None:
    # Not argparse: it is slow to import, and the real CLIs' arguments must pass unread.
    for arg, following in zip(args, [*args[1:], None], strict=True):
        if arg.startswith(f"{name}="):
            return arg.partition("=")[2]
        if arg == name:
            if following is None:
                raise ValueError(f"{name} needs a value")
            return following
    return None


def main(args: list[str]) -> int:
    if not args or args[0] in ("-h", "--help"):
        print(USAGE, file=sys.stdout if args else sys.stderr)
        return 0 if args else 2
    try:
        version = _profiles.checked_version(args[0], flag(args, "--version"))
        named = flag(args, "--script") or os.environ.get("FAKE_PROVIDER_SCRIPT")
        home = Home(os.environ.get("FAKE_PROVIDER_HOME") or default_home())
        script = ScriptFile(named or home.path("script.json"), required=bool(named))
        script.current()
    except (ValueError, ScriptError, OSError) as error:
        print(f"fake_providers: {error}", file=sys.stderr)
        return 2
    home.record_start(args[0], version)
    agent = _profiles.agent_class(args[0])(Wire(), home, args[0], version)
    return Server(agent, script).serve()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
