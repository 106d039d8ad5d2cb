"""Every Python example in the docs runs, and every link leads somewhere."""

import re
import shutil
import subprocess
import sys

import pytest

import acp_bridge
from fake_providers.stubs import AnthropicStub
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
}
RUN = """
import ast, asyncio, sys
code = compile(sys.stdin.read(), "example", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if awaited := eval(code, {"__name__": "__main__"}):
    asyncio.run(awaited)
"""
STAND_INS = {"claude-agent-acp": "fake-claude", "codex-acp": "fake-codex", "gemini": "fake-gemini"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, cwd):
    (tools := tmp_path / "bin").mkdir()
    for executable, profile in STAND_INS.items():
        (tools / executable).write_text(
            f'#!/bin/sh\nexec "{sys.executable}" -m fake_providers {profile} "$@"\n'
        )
        (tools / executable).chmod(0o755)
    for program in ("git", "sh"):
        (tools / program).symlink_to(shutil.which(program))
    env = {"PATH": str(tools), "HOME": str(tmp_path), "ACP_BRIDGE_NO_INSTALL": "1"}
    command = [sys.executable, "-W", "error", "-c", RUN]
    with AnthropicStub() as stub:  # so that an example's gateway never leads to the real API
        env["ANTHROPIC_BASE_URL"] = stub.url
        subprocess.run(command, input=EXAMPLES[name], text=True, cwd=cwd, env=env, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]


def test_the_reference_names_everything_that_is_exported():
    page = (ROOT / "docs/python-api.md").read_text()
    members = [*vars(acp_bridge.Bridge), *vars(acp_bridge.Session)]
    names = [*acp_bridge.__all__, *acp_bridge.events.__all__, *members]
    assert [
        n for n in names if not n.startswith("_") and not re.search(rf"`[\w.]*\b{n}\b", page)
    ] == []
