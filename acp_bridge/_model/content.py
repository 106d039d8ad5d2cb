"""What a prompt is made of."""

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema, model_validator

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.values import Input, valid_text

COMMON_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
PDF = "application/pdf"
_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    PDF: rb"%PDF-",
}


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _decode(data: object) -> object:
    return base64.b64decode(data, validate=True) if isinstance(data, str) else data


_Bytes = Annotated[
    bytes,
    BeforeValidator(_decode),
    PlainSerializer(_encode, when_used="json"),
    WithJsonSchema({"type": "string", "contentEncoding": "base64"}),
]


class Image(Input):
    """A picture in a prompt, or one that a tool of yours returns.

    PNG, JPEG, GIF and WebP go to every built-in agent, if its model takes images.
    """

    type: Literal["image"] = "image"
    """Tells it from the other parts of a prompt, in JSON."""
    data: _Bytes = Field(repr=False)
    """The picture's bytes, or their Base64 as a string."""
    mime_type: str = Field(pattern=r"^image/")
    """Its type, such as `image/png`. If the bytes show another common type, that is sent."""


class Resource(Input):
    """A document in a prompt: embedded if it has `text` or `data`, and otherwise a link.

    Text and links go to every built-in agent, and PDFs to some. Bytes that the agent cannot take
    make the prompt `unsupported`. For such a file, put it in the folder and send a link, which the
    agent opens with its tools.
    """

    type: Literal["resource"] = "resource"
    """Tells it from the other parts of a prompt, in JSON."""
    uri: str = Field(min_length=1)
    """Its name, such as `file:///notes.md`. The bridge reads nothing from there."""
    text: str | None = Field(default=None, repr=False)
    """Its content as text. Give this or `data`, and not both."""
    data: _Bytes | None = Field(default=None, repr=False)
    """Its content as bytes, or their Base64 as a string.

    Bytes count as what they are, whatever `mime_type` says. A CSV file is sent as text if it is
    UTF-8, and a PNG as an image.
    """
    mime_type: str | None = None
    """Its type, such as `application/pdf`, if you know it."""

    @model_validator(mode="after")
    def _one_body(self) -> Self:
        if self.text is not None and self.data is not None:
            raise ValueError("give text or data, not both")
        return self


Part = str | Image | Resource | Mapping[str, Any]
Content = Part | Sequence[Part]
Block = dict[str, Any]


def to_blocks(content: Content) -> list[Block]:
    """Check a prompt and turn it into ACP content blocks."""
    parts = content if isinstance(content, (list, tuple)) else [content]
    blocks = [block for part in parts for block in _blocks(part)]
    for block in blocks:
        if block["type"] != "text" or block["text"].strip():
            return blocks
    raise BridgeError("invalid_argument", "The prompt is empty. Give text or an attachment.")


def _blocks(part: Any) -> list[Block]:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return [{"type": "text", "text": valid_text(text)}]
        case {"type": "image", **fields}:
            return _blocks(Image.model_validate(fields))
        case {"type": "resource", **fields}:
            return _blocks(Resource.model_validate(fields))
        case Image():
            media_type = type_by_signature(part.data) or part.mime_type
            return [{"type": "image", "data": _encode(part.data), "mimeType": media_type}]
        case Resource():
            return _resource_blocks(part)
    raise BridgeError(
        "invalid_argument",
        f"A prompt cannot hold this {quote(part)}. Its parts are strings, Image and Resource, "
        'or dicts whose "type" is "text", "image" or "resource".',
    )


def _resource_blocks(resource: Resource) -> list[Block]:
    """Bytes that are text or a picture go as such, since most agents drop any other bytes."""
    uri, text, data = resource.uri, resource.text, resource.data
    media_type = type_by_signature(data or b"") or resource.mime_type
    where = {"uri": uri} | ({"mimeType": media_type} if media_type else {})
    if data is not None:
        if media_type in COMMON_IMAGES:
            return [*_blocks(f"[{uri}]"), *_blocks(Image(data=data, mime_type=media_type))]
        text = None if media_type == PDF else text_in(data)
        if text is None:
            return [{"type": "resource", "resource": where | {"blob": _encode(data)}}]
    if text is None:
        return [{"type": "resource_link", "name": uri.rpartition("/")[2], **where}]
    return [{"type": "resource", "resource": where | {"text": valid_text(text)}}]


def type_by_signature(data: bytes) -> str | None:
    """The type of a common image or a PDF. APIs refuse one that is labelled as another."""
    return next((name for name, start in _SIGNATURES.items() if re.match(start, data)), None)


def text_in(data: bytes) -> str | None:
    """None unless the bytes are UTF-8 text."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeError:
        return None
    return None if "\0" in text else text


def media_type_of(block: Block) -> str | None:
    """The type of the bytes that a block holds. None for text and links."""
    if block["type"] == "image":
        return str(block["mimeType"])
    if "blob" in block.get("resource", ()):
        return str(block["resource"].get("mimeType", "application/octet-stream"))
    return None


def as_text(blocks: Sequence[Block]) -> str:
    """A prompt for the transcript, which names attachments and does not keep them."""
    return "\n".join(map(_as_text, blocks))


def _as_text(block: Block) -> str:
    if block["type"] == "text":
        return str(block["text"])
    return f"[attached: {block.get('resource', block).get('uri') or block['mimeType']}]"
