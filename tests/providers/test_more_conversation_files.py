"""The files of qwen's, kimi's and copilot's conversations, on small made-up logs."""

import json
import sqlite3
from contextlib import closing

import pytest

from acp_bridge._model.types import Launch
from acp_bridge._providers.copilot.files import CopilotFiles
from acp_bridge._providers.kimi.files import KimiFiles
from acp_bridge._providers.qwen.files import QwenFiles

ID, OTHER = "11111111-1111-4111-8111-111111111111", "22222222-2222-4222-8222-222222222222"
KIMI = f"session_{ID}"
# Its class, its id, its log, and the types of a turn's first line and of a line that may be late.
AGENTS = {
    "qwen": (QwenFiles, ID, f"chats/{ID}.jsonl", "user", "tool_result"),
    "kimi": (KimiFiles, KIMI, f"{KIMI}/agents/main/wire.jsonl", "turn.prompt", "turn.ended"),
    "copilot": (CopilotFiles, ID, f"{ID}/events.jsonl", "user.message", "tool.execution_complete"),
}
each_agent = pytest.mark.parametrize("agent", AGENTS)


def files_of(agent, tmp_path, id_=None, cwd="/project"):
    env = dict.fromkeys(("QWEN_HOME", "KIMI_CODE_HOME", "COPILOT_HOME"), str(tmp_path / "home"))
    kind, usual_id, *_ = AGENTS[agent]
    return kind(Launch((), env, cwd), id_ or usual_id)


def lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def log_of(files):
    found = files.find()
    return found[files.log_among(found)].path


def write(path, data=b"walrus"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def holding(folder, text=b"walrus"):
    return [path for path in folder.rglob("*") if path.is_file() and text in path.read_bytes()]


@each_agent
def test_a_copy_has_what_was_written_late_and_not_the_next_turn(agent, tmp_path):
    *_, log, opener, late = AGENTS[agent]
    files, first = files_of(agent, tmp_path), lines({"type": opener})
    files.lay({log: first})
    mark, kept = files.mark(), first + lines({"type": late})
    files.lay({log: kept + lines({"type": opener}, {"type": late})})
    copy = files_of(agent, tmp_path, files.duplicate(mark))
    assert log_of(copy).read_bytes() == kept
    assert log_of(files_of(agent, tmp_path, copy.duplicate(mark))).read_bytes() == kept


@pytest.mark.parametrize(
    ("agent", "name"),
    [
        ("qwen", f"chats/{ID}.worktree.json"),
        ("qwen", f"subagents/{ID}/agent-a.meta.json"),
        ("qwen", "memory/MEMORY.md"),
        ("kimi", f"{KIMI}/state.json"),
        ("kimi", f"{KIMI}/agents/main/cron/a.json"),
        ("kimi", f"{KIMI}/agents/../wire.jsonl"),
        ("copilot", f"{ID}/workspace.yaml"),
        ("copilot", f"{ID}/session.db"),
        ("copilot", f"{ID}/files/../../../settings.json"),
        ("copilot", f"{OTHER}/events.jsonl"),
    ],
)
def test_a_copy_brings_only_the_conversation(agent, name, tmp_path):
    assert not files_of(agent, tmp_path).allows(name)


@pytest.mark.parametrize(
    ("agent", "kind"),
    [
        ("kimi", "permission.record_approval_result"),
        ("kimi", "permission.set_mode"),
        ("kimi", "cron.add"),
        ("copilot", "permission.completed"),
        ("copilot", "session.permissions_changed"),
        ("copilot", "session.schedule_created"),
    ],
)
def test_a_copy_has_no_grant_however_it_is_spelled_and_keeps_its_marks(agent, kind, tmp_path):
    grant, last = lines({"type": kind, "rule": "walrus" * 20}), lines({"type": "last"})
    log = grant + grant.replace(b".", rb"\u002e") + b"\xef\xbb\xbf" + grant + last
    _, copy = files_of(agent, tmp_path).renamed({AGENTS[agent][2]: log})
    [data] = copy.values()
    assert b"walrus" not in data
    assert data.endswith(last)
    assert list(map(len, data.split(b"\n"))) == list(map(len, log.split(b"\n")))


@each_agent
def test_erasing_leaves_no_trace_and_spares_a_copy(agent, tmp_path):
    files = files_of(agent, tmp_path)
    files.lay({AGENTS[agent][2]: lines({"type": "a", "text": "walrus"})})
    copy = files_of(agent, tmp_path, files.duplicate(None))
    files.erase()
    files.erase()
    assert holding(tmp_path) == [log_of(copy)]
    assert not list(tmp_path.rglob(f"*{ID}*"))


@each_agent
@pytest.mark.parametrize("id_", ["*", "..", "session_*"])
def test_what_is_no_id_erases_nothing(agent, id_, tmp_path):
    files_of(agent, tmp_path).lay({AGENTS[agent][2]: lines({"type": "walrus"})})
    files_of(agent, tmp_path, id_).erase()
    assert holding(tmp_path)


@each_agent
@pytest.mark.parametrize("depth", [0, 1, 2])
def test_no_link_is_followed_out_of_the_home(agent, depth, tmp_path):
    files, outside = files_of(agent, tmp_path), tmp_path / "outside"
    copy = {AGENTS[agent][2]: lines({"type": "walrus"})}
    files.lay(copy)
    link = files.root.joinpath(*log_of(files).relative_to(files.root).parts[:depth])
    outside.mkdir()
    link.symlink_to(link.rename(outside / "moved"))
    assert files.find() == {}
    with pytest.raises(PermissionError):
        files.lay(copy)
    files.erase()
    assert holding(outside)


def test_qwen_keeps_a_large_output_until_its_last_conversation_goes(tmp_path):
    files, home = files_of("qwen", tmp_path), tmp_path / "home"
    output = write(home / "tmp" / ("a" * 64) / "run_shell_command_1.output")
    files.lay({f"chats/{ID}.jsonl": lines({"text": f"Saved to {output}\nRead it."})})
    for name in (f"file-history/{ID}/a", f"debug/{ID}.txt", f"projects/p/subagents/{ID}/a.jsonl"):
        write(home / name)
    copy = files_of("qwen", tmp_path, files.duplicate(None))
    files.erase()
    assert holding(home) == [output]
    copy.erase()
    assert holding(home) == []


def test_kimi_forgets_the_sub_agents_and_tasks_of_undone_turns(tmp_path):
    def turn(number):
        spawned = {"type": "subagent.spawned", "subagentId": f"agent-{number}"}
        return lines({"type": "turn.prompt", "time": number * 10}, spawned, {"id": f"job-{number}"})

    agents, files = f"{KIMI}/agents", files_of("kimi", tmp_path)
    files.lay(
        {
            f"{agents}/main/wire.jsonl": turn(1) + turn(2),
            f"{agents}/agent-1/wire.jsonl": lines({"time": 11}, {"time": 21}),
            f"{agents}/agent-2/wire.jsonl": lines({"created_at": 22}),
            f"{agents}/main/tasks/job-1/output.log": b"one",
            f"{agents}/main/tasks/job-2.json": b"{}",
        }
    )
    copy = files_of("kimi", tmp_path, files.duplicate(str(len(turn(1)))))
    assert {
        name.split("/", 2)[2]: file.path.read_bytes() for name, file in copy.find().items()
    } == {
        "main/wire.jsonl": turn(1),
        "agent-1/wire.jsonl": lines({"time": 11}),
        "main/tasks/job-1/output.log": b"one",
    }
    state = json.loads((log_of(copy).parents[2] / "state.json").read_text())
    assert (state["id"], list(state["agents"])) == (copy.id, ["main", "agent-1"])


def test_kimi_is_told_of_a_move_once_and_its_log_only_grows(tmp_path):
    prompt = {"systemPrompt": "In `/project`.", "environmentDisclosure": {"cwd": "/project"}}
    log = lines(
        {"type": "runtime.set_binding", "workspaceId": "a"}, {"type": "profile.bind"} | prompt
    )
    files_of("kimi", tmp_path).lay({AGENTS["kimi"][2]: log})
    moved = files_of("kimi", tmp_path, cwd="/other")
    moved.follow_move()
    moved.follow_move()
    [path] = tmp_path.rglob("wire.jsonl")
    update, binding = map(json.loads, path.read_bytes().removeprefix(log).splitlines())
    assert update["systemPrompt"] == "In `/other`."
    assert binding["workspaceId"] == path.parents[3].name
    assert json.loads((path.parents[2] / "state.json").read_text())["cwd"] == "/other"


def test_kimi_loses_only_the_indexes_that_have_the_conversation(tmp_path):
    write(tmp_path / "home/cache/query-store/shard-01/db.wal", f"{KIMI} walrus".encode())
    others = write(tmp_path / "home/sessions/.index-cache/scan.json")
    files_of("kimi", tmp_path).erase()
    assert holding(tmp_path) == [others]


def test_copilot_forgets_the_summary_of_an_undone_compaction(tmp_path):
    first, log = lines({"type": "user.message"}), f"{ID}/events.jsonl"
    copy = {log: first + lines({"type": "session.compaction_complete"}), f"{ID}/plan.md": b"a"}
    cut = files_of("copilot", tmp_path).cut(
        copy | {f"{ID}/checkpoints/1.md": b"b"}, str(len(first))
    )
    assert cut == copy | {log: first}


def test_copilot_is_erased_from_a_search_index_that_is_open(tmp_path):
    with closing(sqlite3.connect(write(tmp_path / "home/session-store.db", b""))) as database:
        database.executescript(
            """
            PRAGMA journal_mode = WAL;
            CREATE TABLE sessions (id, summary);
            CREATE TABLE turns (session_id, user_message);
            CREATE VIRTUAL TABLE search_index USING fts5(session_id UNINDEXED, content);
            """
        )
        tables, rows = ("sessions", "turns", "search_index"), [(ID, "walrus"), (OTHER, "seal")]
        with database:
            for table in tables:
                database.executemany(f"INSERT INTO {table} VALUES (?, ?)", rows)
        files_of("copilot", tmp_path).erase()
        for table in tables:
            assert database.execute(f"SELECT * FROM {table}").fetchall() == rows[1:]
        assert holding(tmp_path) == []
