"""Which files are a conversation's, in homes laid out as the real CLIs lay them out."""

import json

import pytest

from acp_bridge import Launch
from acp_bridge._providers.bases import BASES
from acp_bridge._providers.files import read_file

IDS = [f"0000000{n}-0000-7000-8000-000000000000" for n in range(6)]
ID = IDS[2]


def files_of(name, home, cwd="/srv/app", conversation=ID):
    return BASES[name].files(Launch((), {"HOME": str(home)}, cwd), conversation)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(files):
    return {name: read_file(name, found) for name, found in files.find().items()}


def test_claudes_side_files_go_along_and_links_do_not(tmp_path):
    own = {f"{ID}.jsonl": "{}\n", f"{ID}/tool-results/a.txt": "", f"{ID}/subagents/b.jsonl": "{}\n"}
    folder = tmp_path / "a/.claude/projects/-elsewhere"
    write(folder, own | {f"{IDS[0]}.jsonl": "{}\n", "memory/notes.md": "private"})
    (folder / ID / "file").symlink_to(folder / "memory/notes.md")
    (folder / ID / "folder").symlink_to(folder / "memory")
    copy = contents(files_of("claude", tmp_path / "a"))
    assert copy.keys() == own.keys()
    files_of("claude", tmp_path / "b").lay(copy)
    assert all((tmp_path / "b/.claude/projects/-srv-app" / name).exists() for name in own)


def test_codex_takes_its_sub_agents_and_its_sources_up_to_the_fork(tmp_path):
    def line(**meta):
        return json.dumps({"type": "session_meta", "payload": meta}) + "\n"

    def base(n):
        return {"thread_id": IDS[n], "end_byte_offset": len(heads[n])}

    heads = [line()]
    heads += [line(history_base=base(0))]
    heads += [line(history_base=base(1)), line(parent_thread_id=ID), line(parent_thread_id=IDS[3])]
    heads += [line(parent_thread_id=IDS[1])]
    names = [f"2026/01/0{n + 1}/rollout-2026-{id_}.jsonl" for n, id_ in enumerate(IDS)]
    write(tmp_path / ".codex/sessions", {n: h + "{}\n" for n, h in zip(names, heads, strict=True)})
    lines = {
        name: data.count(b"\n") for name, data in contents(files_of("codex", tmp_path)).items()
    }
    assert lines == dict(zip(names, [1, 1, 2, 2, 2], strict=False))


def test_geminis_files_go_to_the_folder_that_is_marked_for_the_directory(tmp_path):
    log = f"chats/session-2026-{ID[:8]}.jsonl"
    own = {log: json.dumps({"sessionId": ID}) + "\n", f"tool-outputs/session-{ID}/a.txt": "a"}
    namesake = {f"chats/session-2025-{ID[:8]}.jsonl": '{"sessionId": "another"}\n'}
    write(tmp_path / "a/.gemini/tmp/old", own | namesake)
    copy = contents(files_of("gemini", tmp_path / "a"))
    assert copy.keys() == own.keys()
    markers = {"app/.project_root": "/other/app", "app-1/.project_root": "/srv/app"}
    write(tmp_path / "b/.gemini/tmp", markers)
    files_of("gemini", tmp_path / "b").lay(copy)
    assert (tmp_path / "b/.gemini/tmp/app-1" / log).exists()


@pytest.mark.parametrize("name", ["claude", "codex", "gemini"])
def test_no_name_and_no_id_leads_out_of_the_conversation(tmp_path, name):
    starts = (ID, f"chats/{ID}", "2026/01/01")
    names = [f"{s}/{rest}" for s in starts for rest in ("../x", "..\\x", "/x", "x/", "C:x", ".. ")]
    names += ["settings.json", "../config.toml", f"/{ID}.jsonl", f"{ID}.jsonl\n"]
    assert not any(map(files_of(name, tmp_path).allows, names))
    for conversation in ("..", ".*", "../..", "memory"):
        files = files_of(name, tmp_path, conversation=conversation)
        assert not files.allows(f"{conversation}/MEMORY.md")
