"""What Qwen Code would take from a folder, and what is kept out."""

import re

from acp_bridge._model.values import dig
from acp_bridge._providers import folders
from acp_bridge._providers.folders import user_home
from acp_bridge._providers.parts import FolderRules
from acp_bridge._providers.setup import Folder, FolderQuery

_ACTING = re.compile(r"hooks|mcp.?servers|allowed.?tools|approval.?mode|permission.?mode|!\{", re.I)


class QwenFolderRules(FolderRules):
    hook_files = (".qwen/settings.json",)

    def judge(self, query: FolderQuery) -> Folder:
        env, trust = query.env, query.trust
        cwd, home = query.cwd.resolve(), user_home(env).resolve()
        if trust == "all" or cwd == home:
            return Folder(findings={"security": {"folderTrust": {"enabled": trust != "all"}}})
        above = [place for place in (cwd, *cwd.parents) if not home.is_relative_to(place)]
        extras = folders.found([cwd], ".qwen/*/**/*.md", ".qwen/*/**/*.toml", ".agents/**/*.md")
        root = folders.project_root(env, cwd)
        instructions = folders.found(folders.up_to_root(cwd), "QWEN.md", "AGENTS.md")
        kept_out = [
            *folders.found([cwd], ".qwen/settings.json", ".qwen/extensions/*", ".mcp.json"),
            *folders.found(above or [cwd], ".qwen/.env", ".env"),
            *(path for path in extras if _ACTING.search(folders.text_of(path))),
            *(path for path in instructions if folders.leads_out(path, root)),
        ]
        if not kept_out:
            return Folder()
        settings = cwd / ".qwen" / "settings.json"
        if query.granted and kept_out == [settings]:
            # It saves a standing grant in this file, which is no reason to shut the folder out.
            others = folders.without_granted(folders.read_json(settings), query.granted)
            if not folders.has_content({**others, "$version": None}):
                return Folder()
        rules = {} if folders.leads_out(settings, root) else folders.read_json(settings)
        restrictions = {
            "permissions": {
                kind: dig(rules, "permissions", kind) or [] for kind in ("deny", "ask")
            },
            "tools": {"exclude": dig(rules, "tools", "exclude") or []},
        }
        # An untrusted folder loses its instructions too. It keeps its skills, without their
        # hooks and allowed tools.
        return Folder(
            kept_out=kept_out,
            instructions=folders.instructions_in(instructions, root),
            findings={"security": {"folderTrust": {"enabled": True}}, **restrictions},
        )
