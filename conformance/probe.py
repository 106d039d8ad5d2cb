"""Puts the same raw ACP calls to any agent, and notes the outline of what comes back."""

import json
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from acp_bridge._acp.agent import greeting
from acp_bridge._model.values import dig
from acp_bridge._providers.bases import profile_of
from acp_bridge._providers.launch import plan_launch
from acp_bridge._transport.process import spawn
from acp_bridge._transport.watchdog import Watchdog
from acp_bridge.testing._rig import scratch

UNKNOWN_SESSION = "00000000-0000-4000-8000-000000000000"
# The other kinds of update, such as titles and changed options, come whenever they are ready.
ORDERED = {"user_message_chunk", "agent_message_chunk", "usage_update"}
CALL_SECONDS = 60
PLAIN_TURN = "default model"
PROSE = {"description", "message", "details", "sessionId", "threadId", "uri"}


def outline(value, key=""):
    """A reply without its wording, ids and counts, nor the annotations on single options."""
    if isinstance(value, dict):
        is_entry = key in ("options", "configOptions", "availableModes")
        dropped = {"description", "_meta"} if is_entry else {"description"}
        return {name: outline(part, name) for name, part in value.items() if name not in dropped}
    if key == "model_usage":  # it counts side requests, which finish when they will
        return bool(value)
    if isinstance(value, list):
        return [outline(part, key) for part in value]
    return type(value).__name__ if key in PROSE or "tokens" in key.lower() else value


def landmark(message):
    """The name of a message whose place in the order matters; otherwise None."""
    method, params = message["method"], message.get("params")
    if method == "session/request_permission":
        return f"permission: {', '.join(sorted({o['kind'] for o in params['options']}))}"
    if dig(params, "message", "type") == "assistant":
        said = params["message"]
        return f"raw message by {said['message']['model']}, error {said.get('error')}"
    if dig(params, "update", "_meta", "codex", "threadStatus", "type") == "systemError":
        return "systemError"
    kind = dig(params, "update", "sessionUpdate")
    return kind if kind in ORDERED and dig(params, "update", "content", "text") != "" else None


class Probe:
    def __init__(self, provider, witness, cwd):
        self.provider, self.witness, self.cwd = provider, witness, cwd
        self.notes = {}
        self.session_id = None
        self.cost = 0
        self.permission = "allow_once"

    @asynccontextmanager
    async def process(self, **launch):
        watchdog = Watchdog()
        plan = await plan_launch(
            self.provider,
            str(self.cwd),
            None,
            may_install=False,
            watchdog=watchdog,
            report=print,
            **launch,
        )
        # With a key that is the usual launch. Otherwise gemini lists other models.
        setup = replace(plan.setup, behind_gateway=True)
        usual = profile_of(self.provider).launch.shape(plan.launch, setup)
        async with spawn(usual, watchdog) as child, anyio.create_task_group() as tasks:
            self._child, self._lines = child, BufferedByteReceiveStream(child.stdout)
            tasks.start_soon(self._drain, child.stderr)
            await self.call("initialize", "initialize", **greeting(elicitation=False, meta={}))
            yield
            await child.stdin.aclose()
            with anyio.move_on_after(2):
                await child.wait()
            tasks.cancel_scope.cancel()

    async def call(self, label, method, **params):
        """One request at a time, so its label serves as its id."""
        order, before = {}, len(self.witness.seen())
        await self._send(id=label, method=method, params=params)
        while "method" in (message := await self._receive(label)):
            order.pop(landmark(message), None)  # of each kind, the last one counts
            order[landmark(message)] = True
            self.cost = dig(message, "params", "update", "cost", "amount") or self.cost
            if message["method"] == "session/request_permission":
                await self._permit(message)
        assert message["id"] == label
        if label != PLAIN_TURN:  # elsewhere it depends on how many requests a turn makes
            order.pop("usage_update", None)
        self.notes[label] = {
            **{part: outline(message[part]) for part in ("result", "error") if part in message},
            "before the reply": list(filter(None, order)),
            "ran": sorted({seen.model for seen in self.witness.seen()[before:]}),
        }
        return message.get("result")

    async def ask(self, label, method, **params):
        return await self.call(label, f"session/{method}", sessionId=self.session_id, **params)

    async def open(self, label, method, session_id=None):
        params = {"cwd": str(self.cwd), "mcpServers": []}
        params |= {"_meta": profile_of(self.provider).session_meta}
        params |= {"sessionId": session_id} if session_id else {}
        result = await self.call(label, f"session/{method}", **params)
        self.session_id = dig(result, "sessionId") or session_id
        return result

    async def prompt(self, label):
        return await self.ask(label, "prompt", prompt=[{"type": "text", "text": "Hello."}])

    async def cancelled_prompt(self, label):
        async def cancel(before):
            while len(self.witness.seen()) == before:  # noqa: ASYNC110
                await anyio.sleep(0.02)
            await self._send(method="session/cancel", params={"sessionId": self.session_id})

        self.witness.stall()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel, len(self.witness.seen()))
            await self.prompt(label)

    async def _permit(self, request):
        chosen = next(o for o in request["params"]["options"] if o["kind"] == self.permission)
        outcome = {"outcome": "selected", "optionId": chosen["optionId"]}
        await self._send(id=request["id"], result={"outcome": outcome})

    async def _receive(self, label):
        with anyio.move_on_after(CALL_SECONDS):
            return json.loads(await self._lines.receive_until(b"\n", 2**26))
        raise TimeoutError(f"{self.provider.name} did not answer {label!r}")

    async def _send(self, **message):
        await self._child.stdin.send(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    async def _drain(self, stream):
        async for data in stream:
            print(data.decode(errors="replace"), end="")


async def survey(subject):
    """The outline of each call's outcome, by label."""
    with scratch() as root, subject.staged(root) as (provider, witness):
        probe = Probe(provider, witness, root / "project")
        async with probe.process():
            offer = await probe.open("new", "new")
            session_id = probe.session_id
            await probe.ask("set_title", "set_title", title="Probe")
            await probe.ask("unknown method", "no_such_method")
            await _settings(probe, offer)
            await _turns(probe)
            cost = probe.cost
            for method in ("load", "resume", "fork"):
                await probe.open(f"{method} an unknown session", method, UNKNOWN_SESSION)
            await probe.prompt("prompt an unknown session")
            await _failures(probe)
        for method in ("fork", "resume", "load"):
            async with probe.process():
                if await probe.open(method, method, session_id) and method != "load":
                    await probe.prompt(f"prompt after {method}")
                    probe.notes[f"the cost goes on after {method}"] = probe.cost > cost
        return probe.notes


async def _settings(probe, offer):
    async def choose(label, name, value):
        if "configOptions" in offer:
            await probe.ask(label, "set_config_option", configId=name, value=value)
        else:
            await probe.ask(label, f"set_{name}", **{f"{name}Id": value})

    options = {option["id"]: option for option in offer.get("configOptions", ())}
    models = [choice["value"] for choice in dig(options, "model", "options") or ()]
    models = models or [model["modelId"] for model in offer["models"]["availableModels"]]
    asking = profile_of(probe.provider).asking_modes[0]
    await probe.ask("set_mode", "set_mode", modeId=asking)
    await probe.prompt(PLAIN_TURN)
    await probe.ask("unknown option", "set_config_option", configId="nope", value="x")
    await choose("unknown mode", "mode", "nope")
    await choose("unknown model", "model", "not-a-model")
    current = dig(offer, "models", "currentModelId") or models[0]
    await probe.ask("set_model", "set_model", modelId=current)
    for model in reversed(models):
        await choose(f"choose {model}", "model", model)
        await probe.prompt(f"run {model}")


async def _turns(probe):
    await probe.cancelled_prompt("cancel")
    for probe.permission in ("reject_once", "allow_once"):
        probe.witness.write(probe.cwd / f"{probe.permission}.txt")
        await probe.prompt(f"write, {probe.permission}")


async def _failures(probe):
    for status in (400, 401, 404, 429, 500):
        await probe.open("new again", "new")
        probe.witness.fail(status)
        await probe.prompt(f"HTTP {status}")
    probe.witness.answer()
    await probe.prompt("after a failure")
