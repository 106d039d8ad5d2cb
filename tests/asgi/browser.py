"""Headless Chromium, driven through its DevTools protocol, and the other outside tools.

Without one a test skips, or fails if $ACP_BRIDGE_REQUIRE_CLIENTS is set.
"""

import base64
import itertools
import json
import os
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio
import httpx2
import pytest

from tests.support import until


def missing(reason):
    if os.environ.get("ACP_BRIDGE_REQUIRE_CLIENTS"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


class Page:
    def __init__(self, socket):
        self.errors = []
        self._socket = socket
        self._ids = itertools.count(1)

    async def command(self, method, **params):
        await self._socket.send_json(
            {"id": (id_ := next(self._ids)), "method": method, "params": params}
        )
        while (message := await self._socket.receive_json()).get("id") != id_:
            if message.get("method") == "Runtime.exceptionThrown":
                self.errors.append(message["params"])
        return message.get("result", {})  # there is none while the page is being replaced

    async def value(self, script):
        reply = await self.command("Runtime.evaluate", expression=script, returnByValue=True)
        return None if "exceptionDetails" in reply else reply.get("result", {}).get("value")

    async def until(self, script):
        with anyio.move_on_after(60):
            while not (value := await self.value(script)):  # noqa: ASYNC110
                await anyio.sleep(0.02)
            return value
        raise AssertionError(f"Never true: {script}\n{await self.value('document.body.innerText')}")

    async def act(self, selector, script):
        """Run `script` on the element `it`, once that is shown and enabled."""
        it = f"document.querySelector({json.dumps(selector)})"
        await self.until(f"(it => it.checkVisibility() && !it.disabled && ({script}, 1))({it})")

    async def click(self, selector):
        await self.act(selector, "it.click()")

    async def type(self, selector, text):
        await self.act(selector, "it.select()")
        await self.act(selector, "it.focus()")
        await self.command("Input.insertText", text=text)

    async def texts(self, selector):
        found = f"document.querySelectorAll({json.dumps(selector)})"
        return await self.until(f"{found}.length && [...{found}].map(each => each.textContent)")

    async def reload(self):
        await self.value("window.old = true")
        await self.command("Page.reload")
        await self.until("!window.old")

    async def go(self, url):
        await self.value("window.old = true")
        await self.command("Page.navigate", url=url)
        await self.until("!window.old")

    async def shows(self, selector, texts):
        """Wait until the elements that match have exactly these texts."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})].map(it => it.textContent)"
        await self.until(f"JSON.stringify({found}) == JSON.stringify({json.dumps(texts)})")

    async def press(self, key, *, shift=False):
        """Enter or Tab, as the keyboard sends it."""
        code, text = {"Enter": (13, "\r"), "Tab": (9, "")}[key]
        fields = {"key": key, "windowsVirtualKeyCode": code, "modifiers": 8 if shift else 0}
        await self.command("Input.dispatchKeyEvent", type="keyDown", text=text, **fields)
        await self.command("Input.dispatchKeyEvent", type="keyUp", **fields)

    async def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        await self.command("Emulation.setDeviceMetricsOverride", **size)

    async def screenshot(self, path):
        path.write_bytes(base64.b64decode((await self.command("Page.captureScreenshot"))["data"]))


@contextmanager
def chromium(profile):
    """Start a browser for `new_tab`. It needs no event loop, so tests can share it."""
    program = shutil.which("chromium") or missing(
        "No chromium. On Debian: apt-get install chromium"
    )
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--disable-background-timer-throttling",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--remote-debugging-port=0",
        "--window-size=900,800",
        f"--user-data-dir={profile}",
        *["--no-sandbox"] * (os.geteuid() == 0),  # it will not start as root otherwise
    ]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(
        [program, *flags, "about:blank"], start_new_session=True, **quiet
    ) as process:
        try:
            yield profile
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@asynccontextmanager
async def new_tab(profile, url):
    """A tab with a `sessionStorage` of its own. An uncaught error in its page fails the test."""
    announced = profile / "DevToolsActivePort"
    await until(lambda: announced.exists() and "\n" in announced.read_text(), 60)
    address = f"http://127.0.0.1:{announced.read_text().split()[0]}"
    async with httpx2.AsyncClient(base_url=address, trust_env=False, timeout=60) as client:
        tab = (await client.put("/json/new")).json()["id"]
        try:
            path = f"/devtools/page/{tab}"
            async with client.websocket(path, max_message_size_bytes=2**24) as socket:
                page = Page(socket)
                await page.command("Runtime.enable")
                await page.go(url)
                yield page
        finally:
            await client.get(f"/json/close/{tab}")
    assert page.errors == []
