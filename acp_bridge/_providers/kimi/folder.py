"""What Kimi Code would take from a folder, and what is kept out."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from acp_bridge._providers import folders
from acp_bridge._providers.kimi.settings import home_directory
from acp_bridge._providers.parts import FolderRules
from acp_bridge._providers.setup import Folder, FolderQuery, Trust


class KimiFolderRules(FolderRules):
    def judge(self, query: FolderQuery) -> Folder:
        env, cwd, trust = query.env, query.cwd, query.trust
        if not folders.in_repository(cwd):
            return self._judge_servers(env, cwd, cwd, trust)
        # In a repository `default` edits unasked, whatever its permission rules say.
        judged = self._judge_servers(env, folders.up_to_root(cwd)[0], cwd, trust)
        return replace(judged, careful_mode="plan")

    def _judge_servers(self, env: Mapping[str, str], root: Path, cwd: Path, trust: Trust) -> Folder:
        servers = folders.found([root], ".mcp.json") + folders.found([cwd], ".kimi-code/mcp.json")
        servers = [path for path in servers if path.parent != home_directory(env)]
        digest = hashlib.sha256(bytes(cwd.resolve())).hexdigest()[:12]
        if not folders.found([home_directory(env)], f"workspace-trust/*_{digest}*"):
            if trust == "all":
                return Folder(warnings=folders.needs_own_trust("kimi", servers))
            return Folder(kept_out=servers)
        servers = [path for path in servers if not folders.is_blank(path)]
        if servers and trust == "none":
            raise folders.cannot_keep_out("kimi", servers)
        return Folder()
