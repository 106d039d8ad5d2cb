"""Checkpoints: a restore gives the earlier bytes, and changes nothing else."""

import os
import random
import shutil
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from acp_bridge import Bridge, Limits
from acp_bridge._store.sql import SqlStore
from tests.cli_support import COMMAND
from tests.support import ROOT, provider_for, raises, until

pytestmark = pytest.mark.anyio

SMALL = Limits(checkpoint_file_bytes=1000)


def sh(cwd, script):
    who = {
        f"GIT_{role}_{part}": "a" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")
    }
    subprocess.run(["sh", "-ec", script], cwd=cwd, env=os.environ | who, check=True)


def tree(root):
    """Each path with its mode, and its bytes or its link's target."""
    found = {}
    for parent, directories, files in os.walk(root):
        for path in (Path(parent, name) for name in directories + files):
            mode = path.lstat().st_mode
            data = path.read_bytes() if stat.S_ISREG(mode) else None
            found[str(path.relative_to(root))] = (
                mode,
                os.readlink(path) if path.is_symlink() else data,
            )
    return found


async def turn(session, edit):
    """A turn during which `edit`, a function or a shell script, changes the folder."""

    def decide(request):
        edit() if callable(edit) else sh(session.snapshot().cwd, edit)
        return True

    edits[session.id] = decide
    return await session.prompt("Edit.")


edits = {}


async def create(bridge, fake, cwd, **arguments):
    fake.script({"steps": [{"permission": "Edit"}]})
    return await bridge.create_session(
        "fake",
        cwd=cwd,
        checkpoints=True,
        permissions=lambda request: edits[request.session_id](request),
        **arguments,
    )


@pytest.fixture
async def bridge(fake):
    async with Bridge(providers=[provider_for(fake)], limits=SMALL) as bridge:
        yield bridge


@pytest.fixture
async def session(bridge, fake, cwd):
    return await create(bridge, fake, cwd, name="s")


def kinds(changes):
    return {change.path: change.kind for change in changes}


async def test_changes_are_the_turns_own_and_its_diff_applies(session, cwd, tmp_path):
    sh(cwd, "echo one > a; echo gone > b; echo x > 'déjà vu'; printf 'no end' > c; touch mode")
    assert (await turn(session, "true")).changes == ()
    sh(cwd, "echo mine > between")
    shutil.copytree(cwd, tmp_path / "copy")
    result = await turn(
        session, "echo two >> a; rm b 'déjà vu'; mkdir d; mv c d/c; ln -s a link; chmod +x mode"
    )
    assert kinds(result.changes) == {
        **dict.fromkeys(["a", "mode"], "modified"),
        **dict.fromkeys(["b", "c", "déjà vu"], "deleted"),
        **dict.fromkeys(["d/c", "link"], "added"),
    }
    assert (await session.history())[-1].result.changes == result.changes
    diff = await session.diff(result.turn_id)
    assert "diff --git a/d/c b/d/c\n" in diff and "--- a/a\n+++ b/a\n" in diff
    (tmp_path / "diff").write_text(diff)
    sh(tmp_path / "copy", "git apply ../diff")
    assert tree(tmp_path / "copy") == tree(cwd)


async def test_they_are_off_unless_asked_for(bridge, cwd, tmp_path):
    session = await bridge.create_session("fake", cwd=cwd)
    result = await session.prompt("hi")
    for call in (lambda: session.diff(result.turn_id), lambda: session.rewind(None, files=True)):
        with raises("unsupported", "no checkpoints"):
            await call()
    assert len(await session.history()) == 1 and not (tmp_path / "state/checkpoints").exists()


async def test_a_turn_that_fails_has_its_changes_too(session, cwd):
    def edit():
        (cwd / "half").write_text("done")
        raise KeyError("walrus")

    with pytest.raises(KeyError):
        await turn(session, edit)
    [past] = await session.history()
    assert kinds(past.error.partial.changes) == {"half": "added"}
    assert "walrus" not in past.error.message


@pytest.mark.parametrize("when", ["afterwards", "between"])
async def test_the_users_edit_stops_a_restore_and_after_force_can_be_got_back(session, cwd, when):
    sh(cwd, "echo first > a")
    await turn(session, "echo agent >> a; echo agent > b")
    sh(cwd, "echo mine >> a; echo mine > other")
    if when == "between":
        await turn(session, "echo more >> a")
    before, history = tree(cwd), await session.history()
    with raises("files_changed", "force=True") as caught:
        await session.rewind(None, files=True)
    assert caught.value.data == {"paths": ["a"]} and session.has_live_session
    assert (tree(cwd), await session.history()) == (before, history)
    rewound = await session.rewind(None, files=True, force=True)
    assert {path: data for path, (_, data) in tree(cwd).items()} == {
        "a": b"first\n",
        "other": b"mine\n",
    }
    assert kinds(rewound.restored) == {"a": "modified", "b": "deleted"}
    assert tree(rewound.overwritten) == {path: before[path] for path in "ab"}


@pytest.mark.parametrize(
    "since", ["rm -r d; ln -s ../outside d", "seq 1000 > d/a", "rm d/a; mkdir d/a; touch d/a/mine"]
)
async def test_not_even_force_writes_through_a_link_or_over_what_it_cannot_keep(
    session, cwd, tmp_path, since
):
    sh(cwd, "mkdir d ../outside; echo first > d/a; echo second > ../outside/a")
    await turn(session, "echo second > d/a")
    sh(cwd, since)
    before = tree(cwd), tree(tmp_path / "outside")
    with raises("files_changed", "no checkpoint has"):
        await session.rewind(None, files=True, force=True)
    assert (tree(cwd), tree(tmp_path / "outside")) == before


async def test_a_link_that_a_turn_put_in_a_files_place_is_replaced_and_not_followed(session, cwd):
    sh(cwd, "mkdir d ../outside; echo in | tee a b d/a; echo out > ../outside/a")
    before, outside = tree(cwd), tree(cwd.parent / "outside")
    script = "rm -r a b d; ln -s ../outside/a a; ln ../outside/a b; ln -s ../outside d"
    await turn(session, script)
    await session.rewind(None, files=True)
    assert (tree(cwd), tree(cwd.parent / "outside")) == (before, outside)


async def test_what_is_left_out_is_named_and_never_touched(session, cwd):
    sh(cwd, "git init -q; echo .env > .gitignore; echo private > .git/info/exclude")
    sh(
        cwd,
        "echo build >> .gitignore; mkdir build; touch build/old; echo key > .env; seq 999 > big",
    )
    first = await turn(session, "touch private; echo small > grows")
    assert '"big"' in first.notices[0].text and kinds(first.changes) == {"grows": "added"}
    result = await turn(session, "rm .gitignore; echo more >> .env; seq 999 | tee grows new")
    assert kinds(result.changes) == {".gitignore": "deleted"}
    assert '".env", "build", "grows", "new"' in result.notices[0].text
    rewound = await session.rewind(None, files=True)
    assert rewound.left_out == (".env", "build", "grows", "new")
    assert (cwd / ".env").read_text() == "key\nmore\n"
    assert all((cwd / name).exists() for name in ("big", "build/old", "private", "grows", "new"))


@pytest.mark.parametrize(
    ("move", "kept"),
    [
        ("mv .env env.txt", "env.txt"),
        ("mv data dataset", "dataset/deep/a"),
        ("mv data/deep/a a", "a"),
        ("mv .env env.txt; echo more >> env.txt", "env.txt"),
        ("mv ../outside mine", "mine"),
        ("mv .git old", "old/HEAD"),
    ],
)
async def test_what_was_left_out_is_not_deleted_under_its_new_name(session, cwd, move, kept):
    sh(cwd, r"git init -q; printf '.env\ndata' > .gitignore; mkdir -p data/deep")
    sh(cwd, "seq 3 | tee .env data/deep/a ../outside; echo kept > b")
    await turn(session, f"{move}; mv b c; echo more >> c; touch new")
    await session.rewind(None, files=True)
    assert [(cwd / name).exists() for name in (kept, "b", "c", "new")] == [True, True, False, False]


async def test_a_git_directory_of_another_name_is_not_put_back(session, cwd):
    sh(cwd, "git init -q --separate-git-dir=.bare; echo .bare > .gitignore; git add .gitignore")
    await turn(session, "touch a; git add a; git commit -qm agent; rm .gitignore")
    repository = tree(cwd / ".bare")
    await session.rewind(None, files=True)
    assert tree(cwd / ".bare") == repository and not (cwd / "a").exists()


async def test_a_folder_that_a_turn_removes_comes_back_and_one_made_a_link_is_not_followed(
    session, cwd
):
    sh(cwd, "touch a; mkdir ../other; touch ../other/thesis")
    await turn(session, "rm -r ../project")
    await session.rewind(None, files=True)
    assert list(tree(cwd)) == ["a"]
    result = await turn(session, "cd ..; mv project old; ln -s other project")
    assert not result.changes and "cannot be put back" in result.notices[0].text
    with raises("unsupported"):
        await session.rewind(None, files=True, force=True)
    assert list(tree(cwd.parent / "other")) == ["thesis"]


async def test_read_only_directories_are_put_back_and_stay_so(session, cwd):
    sh(cwd, "mkdir d e; echo 1 | tee d/a e/a; chmod 555 e")
    before = tree(cwd)
    await turn(session, "echo 2 | tee d/a e/a; mkdir f; touch f/a; chmod 555 d f")
    await session.rewind(None, files=True)
    assert tree(cwd) == before


@pytest.mark.skipif(os.geteuid() == 0, reason="Root can look into any directory.")
async def test_files_in_a_directory_that_a_turn_opens_are_not_taken_for_new(session, cwd):
    sh(cwd, "mkdir d; touch d/mine; chmod 644 d")
    assert (await turn(session, "chmod 755 d")).changes == ()
    await session.rewind(None, files=True)
    assert (cwd / "d/mine").exists()


async def test_a_tracked_file_is_kept_though_ignored_and_so_is_one_that_the_turn_ignores(
    session, cwd
):
    sh(cwd, "git init -q; echo '*.log' > .gitignore; mkdir src; echo 1 | tee a.log src/b src/c")
    sh(cwd, "git add -f a.log")
    before = tree(cwd)
    await turn(session, "echo src >> .gitignore; echo 2 | tee a.log src/b; rm src/c")
    await session.rewind(None, files=True)
    assert tree(cwd) == before


@pytest.mark.parametrize("ignored", ["", "project"])
async def test_a_folder_inside_a_repository_is_covered_even_if_that_ignores_it(
    session, cwd, ignored
):
    sh(cwd.parent, f"git init -q; echo {ignored} > .gitignore; echo '*.o' > project/.gitignore")
    assert kinds((await turn(session, "touch a a.o ../b")).changes) == {"a": "added"}


async def test_no_setting_of_a_repository_that_the_agent_made_runs_a_program(session, cwd):
    ran = cwd.parent / "ran"
    await turn(
        session,
        f"git init -q inner; cd inner; touch a; git add a; git config core.fsmonitor 'touch {ran}';"
        f"git config filter.x.clean 'touch {ran}'; echo '* filter=x' > .gitattributes; echo b > a",
    )
    await session.rewind(None, files=True)
    assert not ran.exists() and os.listdir(cwd / "inner") == [".git"]


async def test_the_bridges_files_and_the_agents_home_in_the_folder_are_not_its(fake, tmp_path):
    async with Bridge(providers=[provider_for(fake)]) as bridge:
        session = await create(bridge, fake, tmp_path)
        await turn(session, "true")
        assert kinds((await turn(session, "touch a")).changes) == {"a": "added"}
        in_state = await create(bridge, fake, tmp_path / "state")
        with raises("unsupported", "state directory") as caught:
            await turn(in_state, "true")
        assert not caught.value.prompt_sent


async def test_a_checkpoint_that_is_on_another_machine_refuses_the_whole_call(
    session, cwd, tmp_path
):
    await turn(session, "touch a")
    shutil.rmtree(tmp_path / "state/checkpoints")
    await turn(session, "touch b")
    with raises("unsupported", "another machine"):
        await session.rewind(None, files=True, force=True)
    assert sorted(tree(cwd)) == ["a", "b"] and len(await session.history()) == 2


async def test_the_oldest_are_pruned_to_the_total_and_a_larger_folder_is_refused(
    fake, cwd, tmp_path
):
    limits = Limits(checkpoint_bytes=1_000_000)
    async with Bridge(providers=[provider_for(fake)], limits=limits) as bridge:
        session = await create(bridge, fake, cwd)
        ids = [(await turn(session, "head -c 200000 /dev/urandom > a")).turn_id for _ in range(8)]
        assert (tmp_path / "state/checkpoints/shelf.sqlite").stat().st_size <= 1_000_000
        with raises("unsupported", "pruned"):
            await session.diff(ids[0])
        await session.rewind(ids[-3], files=True)
        sh(cwd, "head -c 1000000 /dev/zero > b")
        with raises("limit_exceeded", "checkpoint_bytes") as caught:
            await turn(session, "true")
        assert not caught.value.prompt_sent


async def test_a_fork_keeps_its_checkpoints_and_the_last_delete_leaves_no_contents(
    bridge, session, cwd, tmp_path, monkeypatch
):
    # The purge starts the agent in the cache, and the usual one may be another user's.
    monkeypatch.setenv("ACP_BRIDGE_CACHE_DIR", str(tmp_path / "cache"))
    result = await turn(session, "echo walrus > a")
    fork = await session.fork()
    await bridge.delete_session("s")
    assert "+walrus" in await fork.diff(result.turn_id)
    await fork.rewind(None, files=True)
    await bridge.delete_session(fork.id, purge=True)
    kept = tree(tmp_path / "state/checkpoints").values()
    assert not any(b"walrus" in (data or b"") for _, data in kept)


async def test_without_persistence_they_end_with_the_bridge(fake, cwd, tmp_path):
    async with Bridge(providers=[provider_for(fake)], persist=False) as bridge:
        session = await create(bridge, fake, cwd)
        await turn(session, "touch a")
        copies = Path((await session.rewind(None, files=True)).overwritten)
        assert (copies / "a").exists()
    assert not copies.parents[1].exists() and not (tmp_path / "state").exists()


BEFORE = "mkdir -m 750 d; echo 1 | tee a b d/c; chmod 600 a"
EDIT = "echo 2 > a; rm -r b d; mkdir b; echo 2 | tee b/new d"


async def test_files_are_as_before_if_the_rewind_cannot_be_saved(session, cwd, monkeypatch):
    async def save(*arguments):
        raise OSError("No room.")

    sh(cwd, BEFORE)
    await turn(session, EDIT)
    edited = tree(cwd)
    await session.suspend()
    monkeypatch.setattr(SqlStore, "save", save)
    with pytest.raises(OSError, match="No room"):
        await session.rewind(None, files=True)
    assert tree(cwd) == edited and len(await session.history()) == 1


@pytest.mark.slow
async def test_after_a_kill_at_any_step_all_is_rewound_or_nothing_is(fake, cwd):
    sh(cwd, BEFORE)
    before = tree(cwd)
    async with Bridge() as bridge:
        await turn(await create(bridge, fake, cwd, name="s"), EDIT)
    edited, step = tree(cwd), 0
    while tree(cwd) == edited:
        command = [sys.executable, "-m", "tests.killed_rewinder", str(step := step + 1)]
        assert (await anyio.run_process(command, cwd=ROOT, check=False)).returncode == -9
        async with Bridge() as bridge:
            turns = await (await bridge.open_session("s")).history()
        assert tree(cwd) == (edited if turns else before)
    assert step > 10


@pytest.mark.slow
async def test_an_edit_after_a_killed_restore_loses_nothing_and_stops_nothing(fake, cwd):
    async with Bridge() as bridge:
        await turn(await create(bridge, fake, cwd, name="s"), "mkdir d; echo agent | tee a d/b")
    command = [sys.executable, "-m", "tests.killed_rewinder", "commit"]
    assert (await anyio.run_process(command, cwd=ROOT, check=False)).returncode == -9
    sh(cwd, "echo mine > a; touch d")
    async with Bridge() as bridge:
        session = await bridge.open_session("s")
        notice = await anext(session.events())
        await session.prompt("Go on.")
    copies = Path(notice.text.rpartition(" ")[2].removesuffix("."))
    assert (cwd / "a").read_text() == "mine\n" and (copies / "d/b").read_text() == "agent\n"


@pytest.mark.slow
async def test_a_turn_that_its_host_died_in_is_in_the_history_and_can_be_undone(fake, cwd):
    fake.script({"match": "bad", "steps": [{"shell": "echo bad > a"}, {"do": "hang"}]})
    async with Bridge() as bridge:
        session = await bridge.create_session("fake-claude", cwd=cwd, name="s", checkpoints=True)
        good = await session.prompt("good")
    command = [*COMMAND, "run", "--session", "s", "--permissions", "all", "bad"]
    async with await anyio.open_process(command) as host:
        await until((cwd / "a").exists)
        host.kill()
    async with Bridge() as bridge:
        session = await bridge.open_session("s")
        lost = (await session.history())[-1]
        assert (lost.prompt, lost.error.kind) == ("bad", "turn_lost")
        with raises("files_changed"):
            await session.rewind(good.turn_id, files=True)
        await session.rewind(good.turn_id, files=True, force=True)
        await session.prompt("next")
    assert not tree(cwd) and fake.turns[-1].history[::2] == ["good"]


NAMES = [
    "a",
    "b",
    "d",
    "d/a",
    "d/e",
    "d/e/a",
    "x.log",
    "d/y.log",
    "nested/a",
    "new\nline",
    "\udcff",
]


def edit_at_random(chance, root):
    path, other = (root / chance.choice(NAMES) for _ in range(2))

    def remove():
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def write(data):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def ignore():
        rules = chance.sample(["*.log", "a", "d/", "e", "!d/a", "nested"], chance.randrange(3))
        (root / chance.choice([".gitignore", "nested/.gitignore"])).write_text("\n".join(rules))

    actions = [
        *[lambda: write(chance.randbytes(8))] * 4,
        lambda: write(b"one\r\ntwo\r\n" * chance.randrange(1, 4)),
        lambda: write(chance.randbytes(2000)),
        remove,
        lambda: path.rename(other),
        lambda: path.chmod(chance.choice([0o700, 0o755] if path.is_dir() else [0o600, 0o755])),
        lambda: path.symlink_to(chance.choice(["../outside", "missing"])),
        lambda: path.mkdir(parents=True),
        ignore,
    ]
    if not any(each.is_symlink() for one in (path, other) for each in (one, *one.parents)):
        with suppress(OSError):  # such as a file where a directory is needed
            chance.choice(actions)()


def left_out_now(root):
    """By asking git of each path, which is not how the bridge does it."""
    paths = {path: data for path, (_, data) in tree(root).items() if ".git/" not in path + "/"}
    found = {path for path, data in paths.items() if len(data or "") > 1000}
    for prefix in ("", "nested/"):
        asked = [p.removeprefix(prefix) for p in paths if p.startswith("nested/") == bool(prefix)]
        command, names = ["git", "check-ignore", "-z", "--stdin"], os.fsencode("\0".join(asked))
        done = subprocess.run(command, cwd=root / prefix, input=names, capture_output=True)
        found |= {prefix + name for name in os.fsdecode(done.stdout).split("\0") if name}
    return found


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHECKPOINT_SEEDS", "12"))))
async def test_after_random_edits_a_restore_gives_the_earlier_bytes_and_changes_nothing_else(
    session, cwd, seed
):
    def edit():
        for _ in range(chance.randrange(1, 12)):
            edit_at_random(chance, cwd)

    chance = random.Random(seed)
    sh(
        cwd,
        "mkdir ../outside; git init -q; git init -q nested; echo '* text=auto' > .gitattributes",
    )
    edit()
    sh(cwd, "git add --ignore-errors . ':!nested' 2>/dev/null || true")
    trees, left_out, ids, moved_in = [tree(cwd)], [left_out_now(cwd)], [None], []
    for _ in range(3):
        inodes = {(cwd / path).lstat().st_ino for path in left_out[-1]}
        ids.append((await turn(session, edit)).turn_id)
        trees.append(tree(cwd))
        left_out.append(left_out_now(cwd))
        moved_in.append({path for path in trees[-1] if (cwd / path).lstat().st_ino in inodes})
    target, last = chance.randrange(3), trees[-1]
    never_kept = set().union(*left_out[target:], *moved_in[target:])

    def is_left_out(path):
        return any(f"{path}/".startswith(f"{out}/") for out in never_kept)

    try:
        await session.rewind(ids[target], files=True)
    except Exception as error:
        # Only what was left out can stand in the way, and then nothing has changed.
        in_the_way = error.data["paths"]
        assert all(any(f"{o}/".startswith(f"{p}/") for o in never_kept) for p in in_the_way)
        assert tree(cwd) == last
        return
    now = tree(cwd)
    assert not tree(cwd.parent / "outside")
    for path in {*now, *last, *trees[target]}:
        holds_left_out = any(out.startswith(f"{path}/") for out in never_kept)
        if is_left_out(path) or holds_left_out:
            # It is as it was then or as it is now, and one that was never kept is not deleted.
            assert now.get(path) in [each.get(path) for each in trees[target:]], path
            if all(path in each for each in left_out[target:]):
                assert now.get(path) == last.get(path), path
        else:
            assert now.get(path) == trees[target].get(path), path
