"""A code reviewer with a tool of its own, typed output and a budget, on any provider.

It needs the `http` extra.

git diff | python reviewer.py claude
"""

import sys
from typing import Literal

from pydantic import BaseModel

from acp_bridge import BridgeError, Budget, Provider
from acp_bridge.sync import Bridge

RULES = {"errors": "Never swallow an exception.", "tests": "Each fix comes with a test."}


class Finding(BaseModel):
    path: str
    line: int
    problem: str


class Review(BaseModel):
    verdict: Literal["ship", "hold"]
    findings: list[Finding]


def house_rule(topic: Literal["errors", "tests"]) -> str:
    """The team's rule on a topic. Cite it when the diff breaks it."""
    return RULES[topic]


def review(name: str, diff: str) -> Review:
    provider = Provider(name=name, gateway="observe")  # which counts tokens as they are spent
    with Bridge(persist=False) as bridge:
        session = bridge.create_session(provider, cwd=".", tools=[house_rule])
        result = session.prompt(
            ["Review this diff against the house rules.", diff],
            commands=False,
            output=Review,
            budget=Budget(tokens=200_000, tool_calls=20),
        )
    print(f"{result.model} used {result.usage.total_tokens} tokens.", file=sys.stderr)
    return result.output


if __name__ == "__main__":
    diff = sys.stdin.buffer.read().decode(errors="replace")
    if not diff:
        sys.exit("The diff is empty. Did git fail?")
    try:
        outcome = review(sys.argv[1] if sys.argv[1:] else "claude", diff)
    except BridgeError as error:
        sys.exit(f"{error.kind}: {error}")
    for finding in outcome.findings:
        print(f"{finding.path}:{finding.line}: {finding.problem}")
    sys.exit(outcome.verdict != "ship")
