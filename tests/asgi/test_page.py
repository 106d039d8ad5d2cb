"""The example page, in Chromium. The test of widths leaves screenshots in its directory."""

import json
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from acp_bridge import Bridge, Limits
from acp_bridge._util.http import serving
from acp_bridge.asgi import create_app
from tests.asgi.browser import chromium, new_tab
from tests.asgi.support import GATED, READ_AND_WRITE, TOKEN, WRITE, Client, granted, served
from tests.support import ROOT, provider_for, until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

PAGE = ROOT / "docs/examples/chat.html"
MARKUP = '<img src=x onerror="window.ran = 1"><b>bold</b> & '
SAID = ".turn .prompt, .answer"
DIFF = {
    "type": "diff",
    "path": "/srv/project/src/greeting.py",
    "oldText": "# 1\n# 2\n\ndef greet(name):\n    return '<b>Hello</b>'\n\ngreet('you')\n",
    "newText": "# 1\n# 2\n\ndef greet(name):\n    return f'Hello, {name}'\n\ngreet('you')\n",
}
EDIT = {
    "match": "Greet",
    "steps": [
        {"tool": "Read greeting.py", "kind": "read", "output": "def greet(name): ..."},
        {"say": "The function ignores its argument. I will put the name in."},
        {"tool": "Edit file", "id": "e", "open": True, "updates": [{"content": [DIFF]}]},
        {"permission": "Edit file", "id": "e", "write": "out.txt"},
    ],
}


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("browser")) as profile:
        yield profile


@pytest.fixture
def visit(browser, bridge, cwd):
    return partial(visiting, browser, cwd, bridge=bridge)


@asynccontextmanager
async def visiting(browser, cwd, *, bridge, **options):
    """A tab on the session "s", and another client of the same server."""
    async with served(bridge, cwd, page=PAGE, **options) as client:
        session_id = await client.create(permissions="ask")
        async with new_tab(browser, f"{client.url}/?session={session_id}") as page:
            await sign_in(page)
            await page.shows("#model option", ["The agent's own", "fake-small", "fake-large"])
            yield page, client


async def sign_in(page, token=TOKEN):
    await page.type("#token", token)
    await page.click("#enter")


async def send(page, text):
    await page.type("#text", text)
    await page.click("#send")
    await page.until("text.value == ''")


async def choose(page, model):
    await page.act("#model", f"it.value = '{model}', it.dispatchEvent(new Event('change'))")


async def run(client, text):
    """A submitted turn, to its end. Returns its id."""
    turn_id = await client.submit(text)
    await client.call("result", "s", turn_id=turn_id)
    return turn_id


def exchanges(*prompts):
    return [text for prompt in prompts for text in (prompt, f"fake-small heard: {prompt}")]


async def test_a_turn_streams_asks_and_survives_reloads_and_all_of_it_stays_text(visit, fake, cwd):
    write = WRITE["steps"][0] | {"permission": "Write <i>out.txt</i>", "input": {"path": MARKUP}}
    steps = [{"say": MARKUP}, {"wait": "go"}, {"say": "more"}, write, {"say": "Done."}]
    fake.script({"steps": steps})
    no_markup = "!document.querySelector('img, b, i, u') && !window.ran"
    async with visit(allow_writes=True) as (page, client):
        await choose(page, "fake-large")
        await send(page, "Take <u>notes</u>")
        await page.shows(".answer", [MARKUP])
        await page.reload()
        await page.shows(".answer", [MARKUP])
        fake.release("go")
        await page.texts(".question")
        await page.reload()
        await page.shows(".question h2", ["Allow this? Write <i>out.txt</i>"])
        await page.until("model.value == 'fake-large'")
        assert await page.value(no_markup) and not (cwd / "out.txt").exists()

        await page.click("[data-kind=allow_once]")
        await page.shows(".end", ["Done, on fake-large"])
        await page.shows(f"{SAID}, .question", ["Take <u>notes</u>", f"{MARKUP}more", "Done."])
        await page.reload()
        await page.shows(".tool summary", ["Write <i>out.txt</i>: completed"])
        await page.shows("#title", ["Take <u>notes</u>"])
        assert await page.value(no_markup)
        await page.go(client.url)
        await page.shows("#sessions .title", ["Take <u>notes</u>"])
    assert [turn.model for turn in fake.turns] == ["fake-large"] and (cwd / "out.txt").exists()


async def test_a_refused_call_is_told_from_a_failed_one(visit, fake):
    broken = {"tool": "Build", "open": True, "updates": [{"status": "failed"}]}
    fake.script({"steps": [broken, *WRITE["steps"]]})
    async with visit() as (page, _):
        await send(page, "write")
        await page.click("[data-kind=reject_once]")
        await page.texts(".end")
        await page.shows(".tool summary", ["Build: failed", "Write: refused"])
        await page.reload()
        await page.shows(".tool summary", ["Build: failed", "Write: refused"])
    assert granted(fake) == []


async def test_a_question_that_timed_out_is_not_answered(visit, fake):
    fake.script(WRITE)
    provider = provider_for(fake, timeouts={"question": 0.05})
    async with Bridge(providers=[provider]) as bridge, visit(bridge=bridge) as (page, _):
        await send(page, "write")
        await page.texts(".end")
        await page.shows(".tool summary, .question", ["Write: not answered"])
        await page.reload()
        await page.shows(".tool summary, .question", ["Write: not answered"])


async def test_a_prompt_sent_during_a_turn_shows_as_waiting_after_a_reload_too(visit, fake):
    fake.script(GATED)
    async with visit() as (page, _):
        await send(page, "gated")
        await send(page, "next")
        await page.shows(".unsent p", ["next", "Waiting"])
        await page.reload()
        await page.shows(".unsent p", ["next", "Waiting"])
        fake.release("go")
        await page.shows(f"{SAID}, .unsent", ["gated", "before after", *exchanges("next")])
    assert [turn.text for turn in fake.turns] == ["gated", "next"]


async def test_a_prompt_whose_turn_never_starts_is_kept(visit, fake):
    async with visit() as (page, client):
        await client.call("suspend", "s")
        fake.script({"on": "initialize", "steps": [{"crash": 3, "stderr": "no disk"}]})
        await send(page, "my long prompt")
        assert "no disk" in (await page.texts(".unsent .error"))[0]
        await page.reload()
        assert "no disk" in (await page.texts(".unsent .error"))[0]
        fake.script()
        await page.click(".unsent .edit")
        await page.click("#send")
        await page.shows(f"{SAID}, .unsent", exchanges("my long prompt"))
    assert [turn.text for turn in fake.turns] == ["my long prompt"]


async def test_a_new_tab_finds_the_conversation_in_the_list(browser, bridge, cwd):
    async with served(bridge, cwd, page=PAGE) as client:
        ids = [await client.create(name, permissions="deny") for name in ("a", "b", "c")]
        await client.call("prompt", "a", content="earlier")
        await client.call("prompt", "b", content="latest")
        await client.call("close", "b")
        async with new_tab(browser, client.url) as page:
            await sign_in(page, "wrong")
            await page.shows("#problem", ["The server does not accept this token."])
            await sign_in(page)
            await page.shows("#sessions .title", ["latest", "earlier", "Untitled"])
            await page.click("#sessions a")
            await page.shows(SAID, exchanges("latest"))
            assert await page.value("location.href") == f"{client.url}/?session={ids[1]}"

            await page.value("sessionStorage.token = 'no longer the token'")
            await page.reload()
            await sign_in(page)
            await page.shows(SAID, exchanges("latest"))
            assert TOKEN not in json.dumps(await page.command("Page.getNavigationHistory"))


async def test_a_double_click_opens_one_session_which_asks(browser, bridge, fake, cwd):
    fake.script(WRITE)
    async with served(bridge, cwd, page=PAGE) as client, new_tab(browser, client.url) as page:
        await sign_in(page)
        await page.act("#create", "it.click(), it.click()")
        await send(page, "write")
        await page.shows(".prompt, .question h2", ["write", "Allow this? Write"])
        assert len(await client.call("list_sessions")) == 1


async def test_3000_chunks_take_a_few_layouts_and_one_node(visit, fake):
    fake.script({"steps": [{"say": "word${n} ", "count": 3000}, {"wait": "go"}]})
    whole = "".join(f"word{n} " for n in range(3000))
    at_end = "scroller.scrollTop && scroller.scrollHeight - scroller.scrollTop < innerHeight"

    async def check_a_reload():
        await page.reload()
        await page.shows(".answer", [whole])
        await page.until(at_end)
        metrics = (await page.command("Performance.getMetrics"))["metrics"]
        assert 0 < next(each["value"] for each in metrics if each["name"] == "LayoutCount") < 100
        assert await page.value("document.querySelector('.answer').childNodes.length") == 1

    async with visit() as (page, _):
        await send(page, "talk")
        await page.shows(".answer", [whole])
        await page.command("Performance.enable")
        await check_a_reload()  # from the log
        fake.release("go")
        await page.texts(".end")
        await check_a_reload()  # from the history


async def test_the_picker_says_what_became_of_the_model(visit, fake):
    refuse = {"error": {"code": -32602, "message": "Not on your plan"}}
    async with visit() as (page, client):
        await choose(page, "fake-large")
        await page.shows("#change", ["Applied"])
        fake.script({"run": "fake-small"})
        await send(page, "hi")
        await page.shows("#change", ["fake-small answered instead"])
        await page.shows(".end", ["Done, on fake-small, which is not the model that was chosen"])

        await client.call("set_model", "s", model="fake-small")
        await page.shows("#change", ["Changed by another client"])
        assert await page.value("model.value") == "fake-small"

        fake.script({"on": "session/set_config_option", "match": "fake-large", "steps": [refuse]})
        await choose(page, "fake-large")
        await page.shows("#change", ["Not changed"])
        assert await page.value("model.value") == "fake-small"
        assert "Not on your plan" in await page.value("problem.textContent")

        await client.call("suspend", "s")
        await choose(page, "fake-large")
        await page.shows("#change", ["Saved for the next turn"])
        await send(page, "again")
        await page.shows("#change", ["A choice was refused"])
    assert [turn.text for turn in fake.turns] == ["hi"]


async def test_a_turn_that_only_thinks_shows_it(visit, fake):
    fake.script({"steps": [{"wait": "think"}, {"think": "Hmm."}, {"do": "stall"}]})
    async with visit() as (page, _):
        await send(page, "hi")
        await page.shows("#activity", ["Working…"])
        fake.release("think")
        await page.shows(".thought pre, #activity", ["Hmm.", "Thinking…"])
        await page.click("#stop")
        await page.shows(".end, #activity", ["Stopped, on fake-small", ""])


async def test_a_server_that_is_down_shows_and_the_page_goes_on_after(browser, bridge, fake, cwd):
    fake.script(GATED)
    app = create_app(bridge, roots=[cwd], token=TOKEN, page=PAGE)
    async with new_tab(browser, "about:blank") as page:
        async with serving(app) as port, Client(f"http://127.0.0.1:{port}") as client:
            await page.go(f"{client.url}/?session={await client.create()}")
            await sign_in(page)
            await send(page, "gated")
            await page.shows(SAID, ["gated", "before "])
        await page.shows("#connection", ["The server does not answer. This page keeps trying."])
        fake.release("go")
        async with serving(app, port=port), Client(client.url) as client:
            await run(client, "meanwhile")
            await page.shows(SAID, ["gated", "before after", *exchanges("meanwhile")])
            await page.shows("#connection, #activity", ["", ""])


async def test_a_question_shows_its_paths_and_its_change(visit, fake, cwd):
    fake.script(EDIT)
    async with visit() as (page, _):
        await send(page, "Greet")
        await page.shows(".question .path", [str(cwd / "out.txt"), DIFF["path"]])
        assert await page.texts(".question .diff > *") == [
            "  \n  def greet(name):",
            "-     return '<b>Hello</b>'",
            "+     return f'Hello, {name}'",
            "  \n  greet('you')",
        ]


@pytest.mark.parametrize("allow_writes", [False, True])
async def test_a_question_has_only_the_buttons_that_the_server_takes(visit, fake, allow_writes):
    fake.script(READ_AND_WRITE)
    every = ["allow_once", "allow_always", "reject_once"]
    kinds = "[...document.querySelectorAll('.question button')].map(it => it.dataset.kind)"
    async with visit(allow_writes=allow_writes) as (page, _):
        await send(page, "both")
        await page.shows(".question h2", ["Allow this? Read"])
        assert await page.value(kinds) == (every if allow_writes else ["allow_once", "reject_once"])
        await page.click("[data-kind=allow_once]")
        await page.shows(".question h2", ["Allow this? Write"])
        assert await page.value(kinds) == (every if allow_writes else ["reject_once"])
    assert granted(fake) == ["Read"]


async def test_turns_outlast_the_trimmed_log_and_each_is_drawn_once(visit, fake):
    parts = ["x" * 50_000, "y", "z"]  # enough batches to push the turn's start out of memory too
    long = [step for part in parts for step in ({"wait": part[0]}, {"say": part})]
    fake.script(
        {"match": "tool", "steps": [{"tool": "Search", "output": "found"}]},
        {"match": "long", "steps": [*long, {"wait": "go"}]},
    )
    async with (
        Bridge(providers=[provider_for(fake)], limits=Limits(log_bytes=1024)) as bridge,
        visit(bridge=bridge) as (page, client),
    ):
        await run(client, "tool")
        await client.call("prompt", "s", content="not logged")
        await send(page, "long")
        past = [*exchanges("tool", "not logged"), "long"]
        await page.shows(SAID, past)
        answer = ""
        for part in parts:
            fake.release(part[0])
            answer += part
            await page.shows(SAID, [*past, answer])

        await page.reload()
        await page.shows(".tool summary, .tool pre", ["Search: completed", "found"])
        await page.until("turns.textContent.includes('The beginning of this turn')")
        fake.release("go")
        await page.shows(SAID, [*past, answer])
        await page.shows(".end", ["Done, on fake-small"] * 3)


async def test_a_turn_that_the_history_gives_ahead_of_the_log_is_drawn_once(visit):
    hold_entries = """
        window.held = [];
        Object.defineProperty(EventSource.prototype, "onmessage", {set(take) {
            this.addEventListener("message", (message) => held.push(() => take(message)));
            window.kinds = [];
            this.addEventListener("message", ({data}) => kinds.push(JSON.parse(data).event.kind));
        }});
    """
    async with visit() as (page, client):
        await page.command("Page.enable")
        await page.command("Page.addScriptToEvaluateOnNewDocument", source=hold_entries)
        await page.reload()
        await page.until("'kinds' in window")
        await run(client, "one")
        await page.shows(SAID, exchanges("one"))
        await page.until("kinds.includes('turn_ended')")
        await page.value("held.forEach(take => take())")
        assert await page.texts(f"{SAID}, .end") == [*exchanges("one"), "Done, on fake-small"]


async def test_a_rewind_takes_its_turns_off_the_page(visit, fake):
    fake.script(WRITE)
    async with visit() as (page, client), anyio.create_task_group() as tasks:
        first = await run(client, "one")
        await run(client, "two")
        await page.reload()
        await page.shows(SAID, exchanges("one", "two"))
        await send(page, "write")
        await page.texts(".question")
        # The rewind waits for the question, and `history` for the rewind.
        tasks.start_soon(partial(client.call, "rewind", "s", turn_id=first))
        await until(lambda: client.app._service.waiting.requests)
        await page.reload()
        await page.click("[data-kind=reject_once]")
        await page.shows(SAID, exchanges("one"))
        await send(page, "three")
        await page.shows(SAID, exchanges("one", "three"))
        await page.reload()
        await page.shows(SAID, exchanges("one", "three"))
        await send(page, "four")
        await page.shows(SAID, exchanges("one", "three", "four"))
        await client.call("rewind", "s", turn_id=None)
        await page.shows(".turn", [])


async def test_the_keyboard_is_enough(browser, bridge, fake, cwd):
    fake.script(WRITE)
    async with served(bridge, cwd, page=PAGE) as client, new_tab(browser, client.url) as page:
        await page.until("document.activeElement.id == 'token'")
        await page.command("Input.insertText", text=TOKEN)
        await page.press("Enter")
        await page.texts("#sessions li")
        for key in ("Tab", "Tab", "Enter"):
            await page.press(key)
        await page.until("document.activeElement.id == 'text'")
        await page.command("Input.insertText", text="write")
        await page.press("Enter", shift=True)
        await page.command("Input.insertText", text="this")
        await page.press("Enter")
        await page.texts(".question")
        await page.press("Tab", shift=True)
        await page.press("Enter")
        await page.shows(".tool summary", ["Write: refused"])
    assert [turn.text for turn in fake.turns] == ["write\nthis"]


async def test_every_view_fits_a_phone_and_a_desktop(browser, bridge, fake, cwd, tmp_path):
    word = "/no/such/directory/" + "0123456789abcdef" * 12
    error = {"code": -32603, "message": f"The model's API refused the request for {word}"}
    fake.script(EDIT, {"match": "fail", "steps": [{"error": error}]})
    too_wide = """[...document.querySelectorAll('html, body *')].filter(it =>
        it.getBoundingClientRect().right > innerWidth
        || (!it.matches('h1, input') && it.clientWidth && it.scrollWidth > it.clientWidth)
    ).map(it => it.outerHTML.slice(0, 80))"""

    async def check(view):
        for name, size in {"phone": (375, 667), "desktop": (1280, 800)}.items():
            await page.resize(*size)
            await page.screenshot(tmp_path / f"{view}-{name}.png")
            assert await page.value(too_wide) == [], (view, name)

    async with served(bridge, cwd, page=PAGE, allow_writes=True) as client:
        await client.create(permissions="ask")
        await run(client, "What does this project do, and where should I begin to read it?")
        await client.create("nightly-" + "x" * 60)
        async with new_tab(browser, client.url) as page:
            await sign_in(page, "wrong")
            await page.until("problem.textContent")
            await check("sign-in")
            await sign_in(page)
            await page.texts("#sessions a")
            await check("list")
            await page.type("#cwd", word)
            await page.click("#create")
            await page.until("problem.textContent")
            await check("list-error")
            await page.click("#sessions li:last-child a")
            await send(page, "Greet the user by name")
            await page.texts(".question")
            await check("question")
            await page.click("[data-kind=reject_once]")
            await send(page, "Now fail")
            await page.texts(".error.end")
            await check("error")


async def test_a_question_hides_nothing_that_is_asked(visit, fake):
    command = "echo ok" + "\n" * 30 + "echo \u202etxt.a"
    new_file = {"type": "diff", "path": "/srv/notes", "newText": "new"}
    given = {"command": command, "cwd": "/other", "content": "new"}
    call = {"tool": "Run", "id": "r", "open": True, "updates": [{"content": [new_file]}]}
    fake.script(
        {"steps": [call, {"permission": "Run", "id": "r", "kind": "execute", "input": given}]}
    )
    async with visit() as (page, _):
        await send(page, "run")
        [text] = await page.texts(".question")
        assert "\\u{202e}txt.a" in text and "replaces the whole file" in text
        assert json.loads((await page.texts(".question pre"))[-1]) == {"cwd": "/other"}
        boxes = "[...document.querySelectorAll('.question pre')]"
        assert await page.value(f"{boxes}.every(it => it.scrollHeight <= it.clientHeight)")


async def test_the_second_click_of_a_double_click_allows_nothing(visit, fake):
    fake.script(WRITE)
    async with visit(allow_writes=True) as (page, _):
        await send(page, "write")
        second_click = "it.dispatchEvent(new MouseEvent('click', {detail: 2}))"
        await page.act("[data-kind=allow_once]", second_click)
        assert await page.value("document.activeElement.id") != "scroller"
        await page.click("[data-kind=reject_once]")
        await page.texts(".end")
    assert granted(fake) == []


async def test_a_message_that_another_client_added_to_a_turn_is_shown(visit, fake):
    fake.script({"steps": [{"say": "Well."}, {"steered": 1}]})
    async with visit() as (page, client):
        await send(page, "one")
        await page.texts(".answer")
        assert await client.call("steer", "s", content="and two")
        await page.shows(".turn .prompt", ["one", "and two"])
