"""The example page, in Chromium. Each run leaves a screenshot in its temporary directory."""

import pytest

from tests.asgi.browser import chromium
from tests.asgi.support import TOKEN, WRITE, served
from tests.support import ROOT

pytestmark = pytest.mark.anyio

MARKUP = '<img src=x onerror="window.ran = 1"><b>bold</b> & '


@pytest.mark.slow
async def test_the_page_picks_a_model_streams_asks_and_survives_reloads(
    bridge, fake, cwd, tmp_path
):
    write = WRITE["steps"][0] | {"permission": "Write <i>out.txt</i>", "input": {"path": MARKUP}}
    steps = [{"say": MARKUP}, {"wait": "go"}, {"say": "more"}, write, {"say": "Done."}]
    fake.script({"steps": steps})
    options = {"page": ROOT / "docs/examples/chat.html", "allow_writes": True}
    async with (
        served(bridge, cwd, **options) as client,
        chromium(tmp_path / "browser", client.url) as page,
    ):
        await page.type("#token", "wrong")
        await page.click("#open")
        await page.until("problem.textContent.includes('token')")
        await page.type("#token", TOKEN)
        await page.click("#open")
        assert "fake-large" in await page.texts("#model option")
        await page.act("#model", "it.value = 'fake-large', it.dispatchEvent(new Event('change'))")
        await page.until("change.textContent")
        await page.type("#text", "Take <u>notes</u>")
        await page.click("#send")
        assert await page.texts(".answer") == [MARKUP]

        await page.reload()
        assert await page.texts(".answer") == [MARKUP]
        fake.release("go")
        await page.texts(".question")
        await page.reload()
        assert "Write <i>out.txt</i>" in (await page.texts(".question"))[0]
        await page.until("model.value == 'fake-large'")
        await page.screenshot(tmp_path / "question.png")
        assert await page.value("log.querySelectorAll('img, b, i, u').length") == 0
        assert not (cwd / "out.txt").exists()

        await page.click(".question .allow_once")
        assert await page.texts(".end") == ["end_turn, on fake-large"]
        assert await page.texts(".prompt, .answer, .question") == [
            "Take <u>notes</u>",
            f"{MARKUP}more",
            "Done.",
        ]
        assert await page.value("[window.ran, problem.textContent]") == [None, ""]
        assert page.errors == []
    assert [turn.model for turn in fake.turns] == ["fake-large"] and (cwd / "out.txt").exists()
