"""What Copilot CLI would take from a folder, and what is kept out."""

from pathlib import Path

from acp_bridge._providers import folders
from acp_bridge._providers.copilot.settings import config_file
from acp_bridge._providers.folders import user_home
from acp_bridge._providers.parts import FolderRules
from acp_bridge._providers.setup import Folder, FolderQuery

_SETTINGS = (".github/copilot/settings*.json", ".claude/settings*.json")
# It loads these only in a folder on its own list. Hooks run in any folder.
_IF_TRUSTED = (".mcp.json", ".github/mcp.json", ".github/lsp.json", ".github/extensions/*")


class CopilotFolderRules(FolderRules):
    hook_files = (".github/hooks/**/*.json", *_SETTINGS)

    def judge(self, query: FolderQuery) -> Folder:
        env, cwd, trust = query.env, query.cwd, query.trust
        home = user_home(env).resolve()
        places = folders.up_to_root(cwd) if folders.in_repository(cwd) else [cwd.resolve()]
        places = [place for place in places if place != home]
        settings = folders.found(places, *_SETTINGS)
        hooks = folders.found(places, ".github/hooks/**/*.json")
        hooks = [path for path in hooks if not folders.is_blank(path)]
        hooks += [path for path in settings if _has_hooks(path)]
        others = folders.found(places, *_IF_TRUSTED)
        listed = folders.read_json(config_file(env)).get("trustedFolders") or ()
        if any(cwd.resolve().is_relative_to(Path(str(path)).resolve()) for path in listed):
            hooks += [path for path in others if not folders.is_blank(path)]
            others = []
        if trust == "none" and hooks:
            raise folders.cannot_keep_out("copilot", hooks)
        if trust == "all":
            return Folder(warnings=folders.needs_own_trust("copilot", others))
        return Folder(kept_out=others)


def _has_hooks(settings: Path) -> bool:
    return folders.has_content(folders.read_json(settings).get("hooks"))
