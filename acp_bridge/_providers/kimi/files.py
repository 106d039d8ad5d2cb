"""Kimi's folder for a conversation: a log for each agent, with its images, plans and outputs.

`state.json` is no part of a copy. It says where the tools run, so it is written for each place.
"""

import hashlib
import io
import json
import re
import time
from collections.abc import Iterable, Mapping
from itertools import takewhile
from pathlib import Path

from acp_bridge._model.values import dig
from acp_bridge._providers import folders
from acp_bridge._providers.files import ConversationFiles, Found, files_in, is_log, newest
from acp_bridge._providers.homes import (
    Record,
    blanked,
    checked,
    editing,
    is_behind_link,
    plain_files,
    record_of,
    remove,
)
from acp_bridge._providers.kimi.settings import home_directory

_ID = re.compile(r"session_[0-9a-f-]{36}")
_LOG = "agents/main/wire.jsonl"
_BINDING = "runtime.set_binding"
_OF_PLACE = re.compile(rb'"workspaceId"|"systemPrompt"')
_OPENERS = ("turn.prompt", "prompt.queued", "full_compaction.begin", "context.clear")
# A resume would restore these: grants, modes that do not ask, and prompts that run by themselves.
_STANDING = ("permission.", "cron.")
_APPROVAL = "permission.record_approval_result"
_INDEXES = ("sessions/.index-cache", "cache/query-store", "search-index")
"""They hold titles, prompts or whole messages. Kimi builds one anew when it is missing."""


class KimiFiles(ConversationFiles):
    @property
    def home(self) -> Path:
        return home_directory(self.launch.env)

    @property
    def root(self) -> Path:
        return self.home / "sessions"

    def pattern(self) -> str:
        part = r"[\w-]{1,100}"
        sides = rf"blobs/{part}|plans/{part}\.md|tasks/{part}(\.json|/output\.log)"
        return rf"(?a){self.id}/agents/{part}/(wire\.jsonl|{sides})"

    def allows(self, name: str) -> bool:
        return bool(_ID.fullmatch(self.id) and re.fullmatch(self.pattern(), name))

    def find(self, since: float = 0) -> dict[str, Found]:
        return {name: file for name, file in self.search(since).items() if self.allows(name)}

    def search(self, since: float) -> Mapping[str, Found]:
        folder = self._folder()
        return files_in(folder.parent, (folder / "agents").rglob("*")) if folder else {}

    def directory(self) -> Path:
        """Where it is already, since a fork's source may be at work there."""
        folder = self._folder()
        return folder.parent if folder else checked(self.home, self._workspace())

    def log_among(self, names: Iterable[str]) -> str | None:
        log = f"{self.id}/{_LOG}"
        return log if log in names else None

    def begins_turn(self, line: bytes) -> bool:
        return record_of(line).get("type") in _OPENERS

    def cut(self, copy: Mapping[str, bytes], mark: str) -> dict[str, bytes] | None:
        """Also without what the later turns left beside the log, which kimi would announce."""
        kept, log = super().cut(copy, mark), f"{self.id}/{_LOG}"
        if not kept:
            return None
        undone = io.BytesIO(copy[log][len(kept[log]) :]).readline()
        if not undone:
            return kept
        for name in filter(is_log, kept.keys() - {log}):
            kept[name] = _before(kept[name], _time_of(undone))
        logs = [data for name, data in kept.items() if is_log(name)]
        return {
            name: data
            for name, data in kept.items()
            if (data if is_log(name) else any(_side_id(name) in each for each in logs))
        }

    def renamed(self, copy: Mapping[str, bytes]) -> tuple[str, dict[str, bytes]]:
        """As in kimi's own forks, the old id stays in the logs."""
        new_id = self.new_id(self.id)
        return new_id, {
            new_id + name.removeprefix(self.id): blanked(data, _stand_in) if is_log(name) else data
            for name, data in copy.items()
        }

    def lay(self, copy: Mapping[str, bytes]) -> tuple[dict[str, bytes], bool]:
        laid = super().lay(copy)
        folder = self._folder()
        if folder:
            self._describe(folder)
        return laid

    def follow_move(self) -> None:
        """Bring it to the launch's directory. A resume would run its tools in the earlier one."""
        folder, own = self._folder(), self._workspace() / self.id
        if not folder:
            return
        cwd = _state(self.home, folder).get("cwd")
        if not (isinstance(cwd, str) and Path(cwd).resolve() == Path(self.launch.cwd).resolve()):
            checked(self.home, own).parent.mkdir(mode=0o700, exist_ok=True)
            folder = folder.rename(own)
            self._describe(folder, cwd=self.launch.cwd)
        for log in plain_files(folder, "agents/*/wire.jsonl"):
            _bind(log, folder.parent.name, self.launch.cwd)

    def drop_grants(self) -> None:
        folder = self._folder()
        for log in plain_files(folder, "agents/*/wire.jsonl") if folder else ():
            with editing(self.home, log) as file:
                if not file:
                    continue
                start = 0
                for line in file.readlines():
                    # Each line is parsed, since the agent could add a grant spelled with escapes.
                    if _is_standing_grant(record_of(line)):
                        file.seek(start)
                        file.write(blanked(line, _stand_in))
                    start += len(line)

    def erase(self) -> None:
        if not _ID.fullmatch(self.id):
            return
        for folder in list(self.root.glob(f"*/{self.id}")):
            remove(self.home, folder)
        for index in _INDEXES:
            files = plain_files(self.home, f"{index}/**/*")
            if any(_mentions(file, self.id) for file in files):
                remove(self.home, self.home / index)

    def _folder(self) -> Path | None:
        if not _ID.fullmatch(self.id):
            return None
        log = newest(plain_files(self.home, f"sessions/*/{self.id}/{_LOG}"))
        return log.parents[2] if log else None

    def _workspace(self) -> Path:
        cwd = self.launch.cwd.replace("\\", "/").rstrip("/")
        slug = re.sub(r"[^a-z0-9._-]+", "-", cwd.rpartition("/")[2].lower()).strip("-")
        slug = slug[:40].strip("-")
        digest = hashlib.sha256(cwd.encode(errors="replace")).hexdigest()[:12]
        return self.root / f"wd_{'workspace' if slug in ('', '.', '..') else slug}_{digest}"

    def _describe(self, folder: Path, **changes: str) -> None:
        """Without `state.json` kimi finds no conversation, and it knows only the agents named."""
        old, now = _state(self.home, folder), int(time.time() * 1000)
        fresh = {"id": self.id, "version": 2, "cwd": self.launch.cwd, "archived": False}
        fresh |= {"createdAt": now, "updatedAt": now, "custom": {}}
        known = old.get("agents")
        agents = _agents(folder) | (known if isinstance(known, dict) else {})
        state = fresh | old | changes | {"agents": agents}
        if state != old:
            folders.replace_file(folder / "state.json", json.dumps(state).encode())


def _state(home: Path, folder: Path) -> Record:
    path = folder / "state.json"
    return record_of(path.read_bytes()) if path.is_file() and not is_behind_link(home, path) else {}


def _agents(folder: Path) -> Record:
    agents: Record = {"main": {"homedir": str(folder / "agents" / "main"), "type": "main"}}
    logs = plain_files(folder, "agents/*/wire.jsonl")
    names = [log.parent.name for log in logs]
    for log in logs:
        with log.open("rb") as lines:
            for record in (record_of(line) for line in lines if b'"subagent.spawned"' in line):
                name, parent = record.get("subagentId"), log.parent.name
                if record.get("type") == "subagent.spawned" and name in names:
                    labels = {"parentAgentId": parent, "profileName": record.get("subagentName")}
                    entry = {"homedir": str(folder / "agents" / str(name)), "type": "sub"}
                    agents.setdefault(
                        str(name), entry | {"parentAgentId": parent, "labels": labels}
                    )
    return agents


def _bind(log: Path, workspace: str, cwd: str) -> None:
    """Add the records that move an agent. What is there stays as it is, and so do the marks.

    It refuses a log that is bound to another workspace, and never renews its system prompt.
    """
    data, bound, prompt, told = log.read_bytes(), None, "", None
    lines = (line for line in io.BytesIO(data) if _OF_PLACE.search(line))
    for record in map(record_of, lines):
        if record.get("type") == _BINDING:
            bound = record.get("workspaceId")
        elif record.get("type") in ("profile.bind", "config.update") and "systemPrompt" in record:
            prompt, told = str(record["systemPrompt"]), dig(record, "environmentDisclosure", "cwd")
    if bound in (None, workspace):
        return
    records: list[Record] = []
    if told and told != cwd:
        prompt = prompt.replace(f"`{told}`", f"`{cwd}`")
        update = {"systemPrompt": prompt, "environmentDisclosure": {"cwd": cwd}}
        records.append({"type": "config.update", **update})
    records.append({"type": _BINDING, "workspaceId": workspace, "runtimeId": "local"})
    stamp = {"agentId": log.parent.name, "time": int(time.time() * 1000)}
    added = "".join(f"{json.dumps(record | stamp)}\n" for record in records).encode()
    with log.open("ab") as file:
        file.write(added if data.endswith(b"\n") else b"\n" + added)


def _stand_in(record: Record) -> Record | None:
    return {"type": "omitted"} if str(record.get("type")).startswith(_STANDING) else None


def _is_standing_grant(record: Record) -> bool:
    return record.get("type") == _APPROVAL and dig(record, "result", "scope") == "session"


def _time_of(line: bytes) -> float:
    record = record_of(line)
    when = record.get("time", record.get("created_at"))
    return when if isinstance(when, int | float) else 0


def _before(log: bytes, end: float) -> bytes:
    lines = io.BytesIO(log).readlines()
    kept = list(takewhile(lambda line: _time_of(line) < end, lines))
    return b"".join(kept)


def _side_id(name: str) -> bytes:
    """The word by which a log refers to `ID/agents/AGENT/KIND/WORD...`."""
    return name.split("/")[4].partition(".")[0].encode()


def _mentions(file: Path, word: str) -> bool:
    try:
        return word.encode() in file.read_bytes()
    except FileNotFoundError:  # A kimi that runs for another conversation has replaced it.
        return False
