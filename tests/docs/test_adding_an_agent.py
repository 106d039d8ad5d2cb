"""The steps of docs/guides/add-an-agent.md, followed to the letter."""

import os
import re
import shlex
import sys
from textwrap import dedent

import pytest

from acp_bridge import Traits
from tests.cli_support import cli, config_file, environment
from tests.support import ROOT

PAGE = (ROOT / "docs/guides/add-an-agent.md").read_text()


@pytest.mark.slow
def test_an_agent_with_three_quirks_fails_and_passes_with_the_lines_printed(tmp_path, cwd):
    blocks = re.findall(r"^    ```\w+\n(.*?)^    ```", PAGE, re.M | re.S)
    definition, template, command, documented = map(dedent, blocks)
    program = tmp_path / "acme"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS {ROOT}/tests/quirky_agent.py\n')
    program.chmod(0o755)
    env = environment(PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (cwd / "acme.template").write_text(template)

    def verify(config, status):
        config_file(tmp_path, config)
        done = cli(*shlex.split(command)[1:], status=status, env=env, cwd=cwd)
        table, _, lines = done.stdout.partition("\n\n")
        return dict(re.split("  +", row)[:2] for row in table.splitlines()[1:]), lines

    outcomes, lines = verify(definition, status=1)
    failed = [name for name, outcome in outcomes.items() if outcome == "fail"]
    assert failed == ["permissions", "API errors", "usage"]
    assert lines == documented

    outcomes, more = verify(definition + lines, status=0)
    assert {outcomes[name] for name in (*failed, "live switch", "sandbox", "shutdown")} == {"pass"}
    assert not more


def test_the_manual_has_every_trait():
    page = (ROOT / "docs/reference/traits.md").read_text()
    assert [name for name in Traits.model_fields if f"`{name}`" not in page] == []
