"""What a prompt is made of."""

import base64
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema, model_validator

from acp_bridge._model.errors import BridgeError, quote
from acp_bridge._model.values import Input, valid_text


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
    """A picture. `data` is its bytes, or their base64 as a string."""

    type: Literal["image"] = "image"
    data: _Bytes = Field(repr=False)
    mime_type: str = Field(pattern=r"^image/")


class Resource(Input):
    """A document: embedded when it has `text` or `data`, otherwise a link for the agent to open."""

    type: Literal["resource"] = "resource"
    uri: str = Field(min_length=1)
    text: str | None = Field(default=None, repr=False)
    data: _Bytes | None = Field(default=None, repr=False)
    mime_type: str | None = None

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
    blocks = list(map(_block, parts))
    for block in blocks:
        if block["type"] != "text" or block["text"].strip():
            return blocks
    raise BridgeError("invalid_argument", "The prompt is empty. Give text or an attachment.")


def _block(part: Any) -> Block:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return {"type": "text", "text": valid_text(text)}
        case {"type": "image", **fields}:
            return _block(Image.model_validate(fields))
        case {"type": "resource", **fields}:
            return _block(Resource.model_validate(fields))
        case Image():
            return {"type": "image", "data": _encode(part.data), "mimeType": part.mime_type}
        case Resource():
            where = {"uri": part.uri} | ({"mimeType": part.mime_type} if part.mime_type else {})
            if part.text is not None:
                return {"type": "resource", "resource": where | {"text": valid_text(part.text)}}
            if part.data is not None:
                return {"type": "resource", "resource": where | {"blob": _encode(part.data)}}
            return {"type": "resource_link", "name": part.uri.rpartition("/")[2], **where}
    raise BridgeError(
        "invalid_argument",
        f"A prompt cannot hold this {quote(part)}. Its parts are strings, Image and Resource, "
        'or dicts whose "type" is "text", "image" or "resource".',
    )


def as_text(blocks: Sequence[Block]) -> str:
    """A prompt for the transcript, which names attachments and does not keep them."""
    return "\n".join(map(_as_text, blocks))


def _as_text(block: Block) -> str:
    if block["type"] == "text":
        return str(block["text"])
    return f"[attached: {block.get('resource', block).get('uri') or block['mimeType']}]"
