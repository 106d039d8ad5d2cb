"""What a caller gives reaches the model, or is refused before the prompt is sent."""

import pytest

from acp_bridge import Bridge, Image, McpServer, Provider, Resource
from acp_bridge._model.types import Launch
from acp_bridge._providers.mcp_servers import check_commands
from fake_providers import Fake
from tests.support import provider_for, raises

pytestmark = pytest.mark.anyio

PNG = b"\x89PNG\r\n"


async def test_bytes_are_sent_as_what_they_are_whatever_their_label(session, fake):
    await session.prompt(
        [
            Resource(uri="a.csv", data="\ufeffé,1".encode(), mime_type="application/vnd.ms-excel"),
            Resource(uri="b", data=PNG),
            Image(data=b"\xff\xd8\xff", mime_type="image/png"),
            Resource(uri="c", data=b"%PDF-1.4"),
        ]
    )
    text, name, image, photo, pdf = fake.turns[0].prompt
    assert (text["resource"]["text"], name["text"]) == ("é,1", "[b]")
    assert (image["type"], image["mimeType"]) == ("image", "image/png")
    assert (photo["mimeType"], pdf["resource"]["mimeType"]) == ("image/jpeg", "application/pdf")


@pytest.mark.parametrize("name", ["fake-claude", "fake-codex", "fake-gemini"])
async def test_bytes_that_the_model_would_not_get_are_refused(name, tmp_path, cwd):
    fake = Fake(tmp_path / "home", name)
    drawing = Image(data=b"<svg/>", mime_type="image/svg+xml")
    async with Bridge(providers=[provider_for(fake)]) as bridge:
        session = await bridge.create_session(name, cwd=cwd)
        for attachment in (Resource(uri="a.xlsx", data=b"PK\0"), drawing):
            with raises("unsupported", "send a link") as caught:
                await session.prompt(["look", attachment])
            assert not caught.value.prompt_sent
        with raises("unsupported", "that is not UTF-8"):
            await session.prompt(["look", Resource(uri="a", data=b"caf\xe9", mime_type="text/csv")])
    assert fake.turns == []


def refusing(message):
    return {"match": "look", "steps": [{"error": {"code": -32603, "message": message}}], "times": 1}


@pytest.mark.parametrize(
    ("message", "starts_anew"),
    [
        ("HTTP 400: This model takes no image.", True),
        ("HTTP 400: Request contains an invalid argument.", True),
        ("HTTP 400: Unsupported parameter: temperature", False),
        ("HTTP 500: The image service is down.", False),
    ],
)
async def test_an_image_that_the_api_refuses_is_left_behind(session, fake, message, starts_anew):
    fake.script(refusing(message))
    await session.prompt("walrus")
    with raises("provider_error"):
        await session.prompt(["look", Image(data=PNG, mime_type="image/png")])
    await session.prompt("go on")
    first, _, last = fake.turns
    assert (last.session_id != first.session_id) == starts_anew
    assert "walrus" in " ".join([*last.history, last.text])


async def test_a_conversation_with_no_transcript_is_not_given_up_for_an_image(bridge, fake, cwd):
    fake.script(refusing("HTTP 400: This model takes no image."))
    session = await bridge.create_session("fake", cwd=cwd, keep_transcript=False)
    await session.prompt("walrus")
    with raises("provider_error"):
        await session.prompt(["look", Image(data=PNG, mime_type="image/png")])
    await session.prompt("go on")
    assert fake.turns[-1].history[0] == "walrus"


@pytest.mark.parametrize("name", ["fake", "fake-codex"])
@pytest.mark.parametrize(("new", "told"), [("Be brief.", "Be brief."), (None, "no longer hold")])
async def test_a_changed_system_prompt_is_told_once(name, new, told, tmp_path, cwd):
    fake = Fake(tmp_path / "home", name)
    async with Bridge(providers=[provider_for(fake, system_prompt="Be wordy.")]) as bridge:
        session = await bridge.create_session(name, cwd=cwd)
        await session.prompt("one")
        changed = provider_for(fake, system_prompt=new)
        session = await bridge.open_session(session.id, provider=changed, rebind=True)
        await session.prompt("two")
        await session.suspend()
        await session.prompt("three")
    assert [told in turn.text for turn in fake.turns] == [False, True, False]


def test_a_server_whose_command_is_missing_is_refused_unless_it_is_optional(cwd):
    def check(**server):
        provider = Provider(name="claude", mcp_servers=[McpServer(name="zoo", **server)])
        return check_commands(provider, Launch(["claude"], {"PATH": "/bin"}, str(cwd)))

    assert check(command="sh") == []
    assert "runs without it" in check(command="no-such-server", optional=True)[0]
    with raises("unsupported", '"zoo" was not found'):
        check(command="sh", env={"PATH": str(cwd)})
