"""A threaded runtime with its own session table, which reads the key afresh for every process.

    echo "$MY_KEY" > key.txt
    python threaded_runtime.py "Hello" review docs [--provider claude] [--model sonnet]

Each named conversation is prompted in a thread of its own. Run it again, and they go on.
"""

import argparse
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from acp_bridge import Provider
from acp_bridge.sync import Bridge

KEY_VARIABLES = {
    "fake": "FAKE_API_KEY",
    "claude": "ANTHROPIC_API_KEY",
    "codex": "OPENAI_API_KEY",
    "gemini": "GEMINI_API_KEY",
}


def query(sql, *values):
    with closing(sqlite3.connect("runtime.db")) as database, database:
        return database.execute(sql, values).fetchone()


def save(snapshot):
    """Runs before the prompt that depends on it. If it raises, the change is undone."""
    query("REPLACE INTO sessions VALUES (?, ?)", snapshot.name, snapshot.model_dump_json())


def with_fresh_key(name):
    @contextmanager
    def around_process(launch):
        key = Path("key.txt").read_text().strip()  # or ask your vault: blocking is fine here
        yield replace(launch, env={**launch.env, KEY_VARIABLES[name]: key})

    return Provider(name=name, around_process=around_process)


def converse(bridge, name, arguments):
    if row := query("SELECT snapshot FROM sessions WHERE name = ?", name):
        session = bridge.restore_session(row[0], on_change=save)
    else:
        session = bridge.create_session(arguments.provider, cwd=".", name=name, on_change=save)
    if arguments.model:
        session.set_model(arguments.model)
    return f"{name}: {session.prompt(arguments.prompt).text}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("prompt")
    parser.add_argument("conversations", nargs="+")
    parser.add_argument("--provider", choices=KEY_VARIABLES, default="fake")
    parser.add_argument("--model")
    arguments = parser.parse_args()

    query("CREATE TABLE IF NOT EXISTS sessions (name TEXT PRIMARY KEY, snapshot TEXT NOT NULL)")
    providers = [with_fresh_key(name) for name in KEY_VARIABLES]
    # The bridge closes first, so that Ctrl-C ends the turns that the threads are waiting for.
    with ThreadPoolExecutor() as pool, Bridge(persist=False, providers=providers) as bridge:
        for line in pool.map(lambda n: converse(bridge, n, arguments), arguments.conversations):
            print(line)
