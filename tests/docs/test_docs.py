"""Every example in the manual runs, and every link leads somewhere."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from fake_providers.stubs import AnthropicStub
from tests.asgi.browser import missing
from tests.cli_support import config_file, environment
from tests.docs.pages import PAGES, blocks, everywhere

PROGRAMS = everywhere("python")
# .ci/check-release runs the README's. The others here have tests of their own.
SCRIPTS = {
    name: script
    for name, script in everywhere("sh").items()
    if not name.startswith(("README.md", "docs/reference/cli.md"))
    if "serve --http" not in script and "curl " not in script
}
STAND_INS = {"claude-agent-acp": "fake-claude", "codex-acp": "fake-codex", "gemini": "fake-gemini"}
RULES = [
    {"match": "Review this diff", "steps": [{"say": '{"verdict": "ship", "reasons": ["Small."]}'}]},
    {"match": "Add a --version flag", "steps": [{"shell": "echo 1.0 > VERSION"}]},
]
PRINTS = {"Add a --version flag": "+1.0", "Review this diff": "Small.", "ticket 7": "heard"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, tmp_path, cwd):
    (tools := tmp_path / "bin").mkdir()
    (script := tools / "script.json").write_text(json.dumps({"rules": RULES}))
    for executable, profile in STAND_INS.items():
        command = f'"{sys.executable}" -m fake_providers {profile} --script "{script}"'
        (tools / executable).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (tools / executable).chmod(0o755)
    for program in ("git", "sh"):
        (tools / program).symlink_to(shutil.which(program))
    env = {"PATH": str(tools), "HOME": str(tmp_path), "ACP_BRIDGE_NO_INSTALL": "1"}
    command = [sys.executable, "-W", "error", "-c", PROGRAMS[name]]
    with AnthropicStub() as stub:  # So that an example's gateway never leads to the real API.
        env["ANTHROPIC_BASE_URL"] = stub.url
        done = subprocess.run(command, input="+a", text=True, cwd=cwd, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert all(text in done.stdout for prompt, text in PRINTS.items() if prompt in PROGRAMS[name])
    assert not (cwd / "VERSION").exists()


def run_script(script, tmp_path, cwd, *flags):
    real = ("claude", "codex", "gemini")
    config_file(tmp_path, "".join(f'[providers.{name}]\nbase = "fake-{name}"\n' for name in real))
    if "jq " in script and not shutil.which("jq"):
        missing("jq is not installed.")
    commit = "git -c user.name=a -c user.email=a commit -q --allow-empty -m a"
    repository = f"git init -q; {commit}; git branch origin/main; echo a > a; git add a; {commit}"
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return subprocess.run(
        ["bash", "--norc", *flags, "-c", f"{repository}\n{script}"],
        cwd=cwd,
        env=environment(PATH=path, HOME=str(tmp_path), TMPDIR=str(tmp_path)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_script(name, fake, tmp_path, cwd):
    fake.script(*RULES)
    done = run_script(SCRIPTS[name], tmp_path, cwd, "-euo", "pipefail")
    assert done.returncode == 0, done.stderr
    assert ("+1.0" in done.stdout) == ("sessions diff" in SCRIPTS[name])


def review_script(language, tmp_path):
    [block] = blocks("guides/review-in-ci.md", language)
    if language == "sh":
        return block
    (program := tmp_path / "review.py").write_text(block.replace('"claude"', '"fake-claude"'))
    return f'git diff origin/main...HEAD | python "{program}"'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "verdict", "rule", "status"),
    [
        ("sh", "hold", {}, 1),
        ("sh", "ship", {"run": "claude-haiku-5-5"}, 8),
        ("python", "hold", {}, 1),
        ("python", "ship", {"run": "claude-haiku-5-5"}, 1),
    ],
)
def test_a_review_fails_when_it_should(fake, tmp_path, cwd, language, verdict, rule, status):
    answer = json.dumps({"verdict": verdict, "reasons": ["ship"]})
    fake.script(rule | {"steps": [{"say": answer}]})
    done = run_script(review_script(language, tmp_path), tmp_path, cwd)
    assert (done.returncode, len(fake.turns)) == (status, 1), done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_the_python_review_reads_a_diff_that_is_not_all_utf_8(fake, tmp_path, cwd):
    fake.script(*RULES)
    change = r"printf 'caf\351\n' > a; git -c user.name=a -c user.email=a commit -qam a"
    script = f"export PYTHONIOENCODING=utf-8:strict; {change}; {review_script('python', tmp_path)}"
    done = run_script(script, tmp_path, cwd)
    assert (done.returncode, done.stdout) == (0, "Small.\n"), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("language", "setup", "status", "message"),
    [
        ("python", "git branch --delete origin/main", 1, "origin/main"),
        ("sh", "git branch --delete origin/main", 128, "origin/main"),
        ("python", "git branch --force origin/main HEAD", 1, "the diff is empty"),
        ("sh", "git branch --force origin/main HEAD", 1, "the diff is empty"),
    ],
)
def test_a_review_without_a_diff_fails_and_spends_nothing(
    fake, tmp_path, cwd, language, setup, status, message
):
    fake.script(*RULES)
    done = run_script(f"{setup}\n{review_script(language, tmp_path)}", tmp_path, cwd)
    assert done.returncode == status and message in done.stderr
    assert not fake.turns


@pytest.mark.slow
def test_the_shell_review_follows_no_link_that_the_branch_has_put_in_its_way(fake, tmp_path, cwd):
    fake.script(*RULES)
    (note := tmp_path / "note").write_text("mine")
    (cwd / "change.diff").symlink_to(os.devnull)
    (cwd / "review.json").symlink_to(note)
    (cwd / "verdict.json").symlink_to(note)
    done = run_script(review_script("sh", tmp_path), tmp_path, cwd)
    assert done.returncode == 0, done.stderr
    assert note.read_text() == "mine"
    assert "+a" in fake.turns[0].prompt[0]["resource"]["text"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    """`.ci/docs` also checks those into the Python reference, which has no headings until built."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and "." not in anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
