"""Copying and erasing a conversation in a small database that is laid out as OpenCode's is."""

import json
import sqlite3
from contextlib import closing

import pytest

from acp_bridge._model.types import Launch
from acp_bridge._providers import databases
from acp_bridge._providers.opencode.files import OpenCodeFiles

SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = OFF;
    PRAGMA secure_delete = OFF;
    CREATE TABLE session (
        id PRIMARY KEY, project_id, workspace_id, parent_id, slug, directory, path, title, version,
        share_url, summary_additions, summary_deletions, summary_files, summary_diffs, metadata,
        cost, tokens_input, tokens_output, tokens_reasoning, tokens_cache_read, tokens_cache_write,
        revert, permission, agent, model, time_created, time_updated, time_compacting, time_archived
    );
    CREATE TABLE message (id PRIMARY KEY, session_id, time_created, time_updated, data);
    CREATE TABLE part (id PRIMARY KEY, message_id, session_id, time_created, time_updated, data);
    CREATE TABLE event (aggregate_id, data);
    CREATE TABLE session_message (session_id, data);
"""


class Home:
    def __init__(self, path, database):
        self.path, self.database, self.root = path, database, path / "opencode"
        self.count = 0

    def files(self, session):
        return OpenCodeFiles(Launch((), {"OPENCODE_HOME": str(self.path)}, "."), session)

    def new_id(self, kind):
        self.count += 1
        return f"{kind}_{self.count:012x}{'A' * 14}"

    def session(self, parent=None):
        id_ = self.new_id("ses")
        query = "INSERT INTO session (id, parent_id, share_url) VALUES (?, ?, 'shared')"
        self.database.execute(query, [id_, parent])
        return id_

    def say(self, session, time, text, role="user", **part):
        id_, data = self.new_id("msg"), json.dumps({"text": text, **part})
        message = [id_, session, time, time, json.dumps({"role": role, "cost": 1})]
        self.database.execute("INSERT INTO message VALUES (?, ?, ?, ?, ?)", message)
        row = [self.new_id("prt"), id_, session, time, time, data]
        self.database.execute("INSERT INTO part VALUES (?, ?, ?, ?, ?, ?)", row)
        self.database.execute("INSERT INTO event VALUES (?, ?)", [session, data])
        return id_

    def column(self, query, *values):
        return [row[0] for row in self.database.execute(query, values)]

    def parts(self, session):
        query = "SELECT data FROM part WHERE session_id = ? ORDER BY id"
        return [json.loads(data) for data in self.column(query, session)]

    def texts(self, session):
        return [part["text"] for part in self.parts(session)]

    def write(self, name, text):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def holding(self, text):
        """Closing the file of SQLite's locks would release them, so that one is not read."""
        files = (p for p in self.root.rglob("*") if p.is_file() and not p.name.endswith("-shm"))
        return [path.name for path in files if text.encode() in path.read_bytes()]


@pytest.fixture
def home(tmp_path):
    (tmp_path / "opencode").mkdir()
    path = tmp_path / "opencode" / "opencode.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(SCHEMA)
        yield Home(tmp_path, database)


def test_a_mark_holds_in_a_copy_and_takes_in_a_late_answer(home):
    session = home.session()
    assert home.files(session).mark() is None
    home.say(session, 1, "one")
    early = home.files(session).mark()
    home.say(session, 2, "late", "assistant")
    middle = home.files(session).mark()
    home.say(session, 2, "in the same millisecond")
    late = home.files(session).mark()
    home.say(session, 3, "undone")
    copy = home.files(session).duplicate(late)
    assert home.texts(copy) == ["one", "late", "in the same millisecond"]
    for mark in (early, middle):
        assert home.texts(home.files(copy).duplicate(mark)) == ["one", "late"]
    assert home.texts(home.files(session).duplicate(None)) == home.texts(session)
    assert len(home.texts(session)) == 4


@pytest.mark.parametrize("mark", ["", "1", "1:0", "1:2", "2:1", "x:y"])
def test_a_mark_that_is_not_there_gives_no_copy(home, mark):
    home.say(session := home.session(), 1, "one")
    assert home.files(session).duplicate(mark) is None
    assert home.column("SELECT id FROM session") == [session]


def test_a_copy_has_its_own_sub_agents_and_nothing_of_later_turns(home):
    session = home.session()
    child, later_child = home.session(session), home.session(session)
    first = home.say(session, 1, child, state={"time": {"compacted": 4}})
    home.say(child, 2, "task")
    home.say(session, 3, "", tail_start_id=first, state={"time": {"compacted": 6}})
    mark = home.files(session).mark()
    for id_ in (session, child, later_child):
        home.say(id_, 5, "undone")
    copy = home.files(session).duplicate(mark)
    [new_child] = home.column("SELECT id FROM session WHERE parent_id = ?", copy)
    new_first = home.column("SELECT min(id) FROM message WHERE session_id = ?", copy)[0]
    assert home.texts(new_child) == ["task"]
    assert home.parts(copy) == [
        {"text": new_child, "state": {"time": {"compacted": 4}}},
        {"text": "", "tail_start_id": new_first, "state": {"time": {}}},
    ]
    cost = "SELECT total(json_extract(data, '$.cost')) FROM message WHERE session_id = ?"
    assert home.column(cost, session) + home.column(cost, copy) == [3, 0]
    assert home.column("SELECT share_url FROM session WHERE id = ?", copy) == [None]


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE message ADD COLUMN seq",
        "ALTER TABLE part RENAME TO piece",
        "INSERT INTO session_message SELECT id, 'kept elsewhere' FROM session",
        "CREATE TRIGGER t AFTER INSERT ON part BEGIN DELETE FROM event; END",
    ],
)
def test_an_unknown_layout_is_not_copied(home, change):
    home.say(session := home.session(), 1, "one")
    home.database.execute(change)
    assert (home.files(session).mark(), home.files(session).duplicate("1:1")) == (None, None)


def test_a_missing_database_is_not_made(tmp_path):
    files = Home(tmp_path, None).files("ses_" + "A" * 26)
    assert (files.mark(), files.duplicate(None), files.erase(), files.find()) == (*[None] * 3, {})
    assert not list(tmp_path.iterdir())


def test_erasing_leaves_no_text_and_spares_what_is_anothers(home):
    session, other = home.session(), home.session()
    own, shared = (home.write(f"tool-output/{home.new_id('tool')}", t) for t in ("walrus", "seal"))
    home.say(session, 1, "walrus " * 5000)
    home.database.execute("UPDATE part SET data = '{}'")
    home.say(session, 2, "walrus", files=[str(own), str(shared)])
    home.say(home.session(session), 3, "walrus")
    home.say(other, 4, str(shared))
    home.write(f"storage/session_diff/{session}.json", "walrus")
    kept = [f"0 run=b id={other}", "0 run=b pattern=seal", "0 run=c starting"]
    gone = [f"0 run=a id={session}", "0 run=a pattern=walrus", f"0 run=b id={session} walrus"]
    log = home.write("log/opencode.log", "\n".join([*gone, *kept, ""]))
    size = log.stat().st_size
    for _ in range(2):
        home.files(session).erase()
    assert home.holding("walrus") == []
    assert (home.column("SELECT id FROM session"), home.texts(other)) == ([other], [str(shared)])
    assert shared.exists()
    assert (log.read_text().strip().splitlines(), log.stat().st_size) == (kept, size)


def test_erasing_fails_while_a_reader_holds_the_text_and_can_be_repeated(home, monkeypatch):
    monkeypatch.setattr(databases, "_READERS_MILLISECONDS", 0)
    home.say(session := home.session(), 1, "walrus")
    home.database.execute("BEGIN")
    assert home.texts(session)
    with pytest.raises(OSError, match="is being read"):
        home.files(session).erase()
    home.database.execute("COMMIT")
    home.files(session).erase()
    assert home.holding("walrus") == []


def test_a_large_database_is_not_rewritten_and_a_warning_says_so(home, monkeypatch, caplog):
    monkeypatch.setattr(databases, "_LARGEST_REWRITTEN", 0)
    home.say(session := home.session(), 1, "walrus")
    home.files(session).erase()
    assert home.texts(session) == []
    assert "run VACUUM" in caplog.text


def test_no_link_is_followed(home, tmp_path):
    output, outside = home.new_id("tool"), tmp_path / "outside"
    home.say(session := home.session(), 1, output)
    outside.mkdir()
    for name in (output, "user.log"):
        (outside / name).write_text(f"{session}\n")
    for name in ("tool-output", "log"):
        (home.root / name).symlink_to(outside)
    linked = Home(tmp_path / "linked", None)
    linked.root.mkdir(parents=True)
    (linked.root / "opencode.db").symlink_to(home.root / "opencode.db")
    files = linked.files(session)
    for call in (files.mark, lambda: files.duplicate(None), files.erase):
        with pytest.raises(PermissionError):
            call()
    assert home.texts(session) == [output]
    home.files(session).erase()
    assert [path.read_text() for path in outside.iterdir()] == [f"{session}\n"] * 2
