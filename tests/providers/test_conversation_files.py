"""Cutting, copying and erasing a conversation, on small logs in each CLI's own form."""

import json
import sqlite3
import uuid
from contextlib import closing

import pytest

from acp_bridge import Bridge
from acp_bridge._model.types import Launch
from acp_bridge._providers import databases
from acp_bridge._providers.claude.files import ClaudeFiles
from acp_bridge._providers.codex.files import CodexFiles
from acp_bridge._providers.gemini.files import GeminiFiles
from fake_providers import Fake
from tests.support import cancel_natively, provider_for, raises

A, B, C, D = (f"0000000{n}-0000-7000-8000-00000000000{n}" for n in range(1, 5))


def lines(*records):
    return "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in records).encode()


def put(path, data=b"secret"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def holding(text, folder):
    return [p for p in folder.rglob("*") if p.is_file() and text.encode() in p.read_bytes()]


def log_of(files):
    found = files.find()
    return found[files.log_among(found)].path.read_bytes()


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def launch(home):
    names = ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME")
    return Launch((), dict.fromkeys(names, str(home)), "/project")


def user(text):
    return {"type": "user", "message": {"content": [{"type": "text", "text": text}]}}


def test_claudes_copy_has_late_lines_and_cited_files_and_no_cost(launch):
    files = ClaudeFiles(launch, A)
    kept = lines(user("agentId: a1"), {"type": "cost-state", "sessionId": A})
    late = lines(user("[Request interrupted by user]"), {"type": "last-prompt"})
    log = put(files.directory() / f"{A}.jsonl", kept)
    mark = files.mark()
    put(log, kept + late + lines({"type": "queue-operation"}, user("undone a2")))
    put(log.parent / A / "subagents/agent-a1.jsonl", b"tool-results/t1.txt\n")
    for name in ("subagents/agent-a2.jsonl", "tool-results/t1.txt", "tool-results/t2.txt"):
        put(log.parent / A / name, b"x\n")
    copy = ClaudeFiles(launch, files.duplicate(mark))
    names = sorted(name.removeprefix(copy.id) for name in copy.find())
    assert names == [".jsonl", "/subagents/agent-a1.jsonl", "/tool-results/t1.txt"]
    assert len(log_of(copy)) == len(kept + late)
    assert b"cost-state" not in log_of(copy)


@pytest.mark.parametrize("mark", ["", "0", "-1", "x", "99999"])
def test_a_mark_that_is_not_in_the_log_makes_no_copy(launch, mark):
    files = ClaudeFiles(launch, A)
    put(files.directory() / f"{A}.jsonl", lines(user("one")))
    assert files.duplicate(mark) is None


def test_claude_is_erased_from_every_folder_and_from_the_prompt_history(launch, home):
    for folder in ("-project", "-moved"):
        for name in (f"{A}.jsonl", f"{A}.jsonl.0a.set-aside", f"{A}/subagents/agent-a.jsonl"):
            put(home / "projects" / folder / name)
    for name in (f"file-history/{A}/x", f"todos/{A}-agent-{A}.json", f"debug/{A}.txt"):
        put(home / name)
    other = put(home / f"projects/-project/{B}.jsonl", b"other")
    theirs = {"sessionId": B, "display": f"About {A}"}
    history = put(home / "history.jsonl", lines({"sessionId": A, "display": "secret"}, theirs))
    ClaudeFiles(launch, A).erase()
    assert (holding("secret", home), list(home.rglob(f"*{A}*"))) == ([], [])
    assert (other.exists(), json.loads(history.read_bytes())) == (True, theirs)


@pytest.mark.parametrize("kind", [ClaudeFiles, CodexFiles, GeminiFiles])
@pytest.mark.parametrize("word", ["", "*", "..", "memory"])
def test_a_word_that_is_no_id_erases_nothing(launch, home, kind, word):
    files = kind(launch, word)
    path = put(files.root / "project/memory/notes.md")
    files.erase()
    assert path.exists()


def test_no_link_is_followed(launch, home, tmp_path):
    outside = tmp_path / "outside"
    text = lines({"sessionId": A, "session_id": A, "text": "secret"})
    theirs = {put(outside / name, text) for name in (f"{A}.jsonl", f"{A}/x", "history.jsonl")}
    put(home / f"projects/-project/{A}.jsonl", b"\n")
    for name in ("projects/-linked", f"projects/-project/{A}", "file-history"):
        (home / name).symlink_to(outside)
    for name in ("history.jsonl", "state_5.sqlite"):
        (home / name).symlink_to(outside / "history.jsonl")
    for kind in (ClaudeFiles, CodexFiles):
        kind(launch, A).erase()
    assert set(holding("secret", outside)) == theirs
    assert list((home / "projects/-project").iterdir()) == []


def rollout(home, id_, *texts, **meta):
    started = {"type": "event_msg", "payload": {"type": "task_started"}}
    turns = [line for text in texts for line in (started, {"type": "item", "payload": text})]
    data = lines({"type": "session_meta", "payload": {"id": id_, **meta}}, *turns)
    return put(home / f"sessions/2027/01/01/rollout-2027-01-01T00-00-00-{id_}.jsonl", data)


def forked(home):
    """B is a fork of A after one turn, and C is a fork of B."""
    end = rollout(home, A, "shared").stat().st_size
    rollout(home, A, "shared", "later")
    fork = rollout(home, B, "own", history_base={"thread_id": A, "end_byte_offset": end})
    base = {"thread_id": B, "end_byte_offset": fork.stat().st_size}
    rollout(home, C, "last", history_base=base)


@pytest.mark.parametrize("order", [(A, B, C), (B, A, C), (A, C, B), (C, B, A)])
def test_a_codex_rollout_stays_as_far_and_as_long_as_a_fork_needs_it(launch, home, order):
    forked(home)
    needs = {A: {"shared", "later"}, B: {"shared", "own"}, C: {"shared", "own", "last"}}
    for id_ in order:
        CodexFiles(launch, id_).erase()
        del needs[id_]
        left = {text for text in ("shared", "later", "own", "last") if holding(f'"{text}"', home)}
        assert left == set().union(*needs.values())
    assert [path for path in home.rglob("*") if path.is_file()] == []


def test_the_copy_of_a_codex_fork_takes_its_copies_of_the_ancestors_with_it(launch, home):
    forked(home)
    before = set(home.rglob("*"))
    copy = CodexFiles(launch, CodexFiles(launch, C).duplicate(None))
    assert (len(copy.find()), b"last" in log_of(copy)) == (3, True)
    copy.erase()
    assert set(home.rglob("*")) == before


def test_a_codex_copy_has_only_the_sub_agents_of_its_turns(launch, home):
    rollout(home, A, B)
    mark = CodexFiles(launch, A).mark()
    rollout(home, A, B, D)
    for child in (B, D):
        rollout(home, child, f"work {child[7]}", parent_thread_id=A)
    CodexFiles(launch, A).duplicate(mark)
    CodexFiles(launch, A).erase()
    assert (len(holding("work 2", home)), holding("work 4", home)) == (1, [])


def test_codex_indexes_lose_the_text_while_another_process_has_them_open(launch, home, monkeypatch):
    rollout(home, A, "secret")
    with closing(sqlite3.connect(home / "state_5.sqlite", isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        for table, column in (("threads", "id"), ("items", "thread_id")):
            database.execute(f"CREATE TABLE {table} ({column}, text)")
            database.execute(f"INSERT INTO {table} VALUES (?, 'secret'), (?, 'other')", [A, B])
        database.execute("BEGIN")
        database.execute("SELECT * FROM items").fetchall()
        monkeypatch.setattr(databases, "_READERS_MILLISECONDS", 0)
        with pytest.raises(OSError, match="state_5"):
            CodexFiles(launch, A).erase()
        database.execute("COMMIT")
        CodexFiles(launch, A).erase()
        assert database.execute("SELECT text FROM items").fetchall() == [("other",)]
        assert holding("secret", home) == []


def test_geminis_copy_has_an_old_name_and_each_result_once(launch):
    def call(id_):
        return {"type": "gemini", "toolCalls": [{"result": [{"functionResponse": {"id": id_}}]}]}

    files = GeminiFiles(launch, A)
    answer = {"type": "user", "content": [{"functionResponse": {"id": "answered"}}]}
    log = lines({"sessionId": A}, call("answered"), answer, call("cancelled"))
    for minute, data in (("00", log), ("05", lines({"sessionId": A}))):
        put(files.directory() / f"chats/session-2027-01-01T00-{minute}-{A[:8]}.jsonl", data)
    copy = GeminiFiles(launch, files.duplicate(files.mark()))
    assert list(copy.find()) == [f"chats/session-2000-01-01T00-00-{copy.id[:8]}.jsonl"]
    assert (len(log_of(copy)), log_of(copy).count(b'"result"')) == (len(log), 1)


def test_gemini_is_erased_and_a_namesake_stays(launch, home):
    files, namesake = GeminiFiles(launch, A), A[:8] + str(uuid.uuid4())[8:]
    folder = files.directory()
    put(folder / f"chats/session-1-{A[:8]}.jsonl", lines({"sessionId": A}, "secret"))
    other = put(folder / f"chats/session-2-{A[:8]}.jsonl", lines({"sessionId": namesake}))
    for name in (f"chats/{A}/x.jsonl", f"tool-outputs/session-{A}/x.txt", f"{A}/plans/x.md"):
        put(folder / name)
    prompts = put(folder / "logs.json", lines([{"sessionId": A, "x": "secret"}, {"sessionId": B}]))
    files.erase()
    assert (holding("secret", home), list(home.rglob(f"*{A}*"))) == ([], [])
    assert (other.exists(), json.loads(prompts.read_bytes())) == (True, [{"sessionId": B}])


def kept_by(fake):
    return sorted([*fake.home.glob("sessions/*.json"), *fake.home.glob("conversations/*")])


@pytest.mark.anyio
@pytest.mark.parametrize("profile", ["fake-claude", "fake-codex", "fake-gemini"])
async def test_a_side_question_that_fails_or_is_given_up_leaves_no_copy(tmp_path, cwd, profile):
    fake = Fake(tmp_path / profile, profile)
    fake.script({"match": "Fail", "api_error": 401}, {"match": "Wait", "steps": [{"do": "stall"}]})
    async with Bridge() as bridge:
        session = await bridge.create_session(provider_for(fake), cwd=cwd)
        await session.prompt("Remember the walrus.")
        before = kept_by(fake)
        with raises("auth_required"):
            await session.ask("Fail.")
        await cancel_natively(lambda: session.ask("Wait."), lambda: "Wait." in fake.turns[-1].text)
        assert "Remember the walrus." in fake.turns[-1].history
        assert kept_by(fake) == before


@pytest.mark.anyio
async def test_a_copy_that_the_agent_refuses_is_erased(tmp_path, cwd):
    fake = Fake(tmp_path / "claude", "fake-claude")
    fake.script({"on": "session/resume", "steps": [{"error": {"code": -32002, "message": "No."}}]})
    async with Bridge() as bridge:
        session = await bridge.create_session(provider_for(fake), cwd=cwd)
        first = await session.prompt("Remember the walrus.")
        await session.prompt("Remember the heron.")
        await session.rewind(first.turn_id)
        await session.prompt("Which?")
    [refused] = fake.requests("session/resume")
    assert list(fake.home.glob(f"sessions/*{refused['sessionId']}.json")) == []
    assert "walrus" in fake.turns[-1].text
