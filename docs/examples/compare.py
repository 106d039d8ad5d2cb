"""Three agents do one task, each in a git worktree of its own. One then tries again.

Run it in a repository: python compare.py "Add a --version flag" [claude codex gemini]
"""

import argparse
from pathlib import Path

import anyio

from acp_bridge import Bridge


async def attempt(session, task):
    result = await session.prompt(task)
    cost = "no known cost" if result.usage.cost is None else f"${result.usage.cost:.4f}"
    diff = await session.diff(result.turn_id)
    print(f"== {session.provider} on {result.model}, {cost}\n{diff or 'It changed nothing.'}")
    return result


async def main(task, providers, worktrees):
    async with Bridge(persist=False) as bridge:
        sessions = []
        for provider in providers:
            folder = worktrees / provider
            await anyio.run_process(["git", "worktree", "add", "--detach", folder], stderr=None)
            session = await bridge.create_session(
                provider, cwd=folder, permissions="write", checkpoints=True
            )
            sessions.append(session)
        results = await anyio.gather(*(attempt(session, task) for session in sessions))

        # The agent forgets the turn, and its files are as they were.
        session, offered = sessions[0], await sessions[0].offered()
        rewound = await session.rewind(None, files=True)
        print(f"== undid {len(rewound.restored)} of {len(results[0].changes)} changes")
        others = [model for model in offered.models if model not in (offered.model, "default")]
        await session.set_model(others[-1])
        await attempt(session, task)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("task")
    parser.add_argument(
        "providers", nargs="*", default=["fake-claude", "fake-codex", "fake-gemini"]
    )
    parser.add_argument("--worktrees", type=Path, default=Path("../attempts"))
    arguments = parser.parse_args()
    anyio.run(main, arguments.task, arguments.providers, arguments.worktrees)
