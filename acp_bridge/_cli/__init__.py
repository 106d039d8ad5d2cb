"""The `acp-bridge` command. It translates; the rules are `Session`'s."""

import signal
import sys
from itertools import takewhile
from typing import NoReturn

import click

from acp_bridge._cli import failures
from acp_bridge._cli.agent import agent
from acp_bridge._cli.choices import models, set_model, set_option
from acp_bridge._cli.completion import completion
from acp_bridge._cli.doctor import doctor, providers
from acp_bridge._cli.options import Settings
from acp_bridge._cli.run import run
from acp_bridge._cli.serve import serve
from acp_bridge._cli.sessions import sessions
from acp_bridge._cli.signals import Signalled
from acp_bridge._cli.verify import verify
from acp_bridge._model.errors import BridgeError
from acp_bridge._version import __version__


@click.group(
    commands=[
        run,
        models,
        sessions,
        set_model,
        set_option,
        providers,
        doctor,
        verify,
        agent,
        serve,
        completion,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Try it without an account: acp-bridge run fake hi --model fake-large",
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """Run Claude Code, Codex and other ACP agents on the model and options you chose."""


def main() -> NoReturn:
    # Known before parsing, so that a mistake in the arguments is reported as JSON too.
    settings = Settings(json="--json" in takewhile("--".__ne__, sys.argv))
    try:
        status = cli.main(prog_name="acp-bridge", obj=settings, standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except click.Abort:
        status = failures.report_signal(Signalled(signal.SIGINT), settings)
    except Signalled as signalled:
        status = failures.report_signal(signalled, settings)
    except (BridgeError, click.ClickException, OSError) as error:
        status = failures.report(error, settings)
    sys.exit(status)
