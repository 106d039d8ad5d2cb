"""`acp-bridge completion`."""

import click
from click.shell_completion import shell_complete

from acp_bridge._cli.options import common_options


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@common_options
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script.

    \b
    bash:  eval "$(acp-bridge completion bash)"
    zsh:   eval "$(acp-bridge completion zsh)"
    fish:  acp-bridge completion fish | source
    """
    root = context.find_root().command
    shell_complete(root, {}, "acp-bridge", "_ACP_BRIDGE_COMPLETE", f"{shell}_source")
