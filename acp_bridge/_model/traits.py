"""`Traits`: an agent's departures from the protocol, as data.

A built-in's `Profile` has the same fields, and a `Provider`'s traits replace those that they state.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field, StrictBool

from acp_bridge._model.values import Frozen, FrozenDict, Input, Items, T

CommandKind = Literal["none", "local", "turn", "clear", "writes", "forbidden"]
"""What a provider would make of a prompt.

none       text for the model
local      a command that leaves the conversation as it is
turn       a command that runs the model, or otherwise changes the conversation
clear      a command that drops the conversation
writes     a `turn` that writes files unasked: a command only under permissions="write" or "all"
forbidden  a command that would write the login or settings: always sent as text
"""


def _printable(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError("must be printable text, and not blank")
    return text


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be blank")
    return text


def _variable_name(text: str) -> str:
    if not (text.isascii() and text.isidentifier()):
        raise ValueError("must be the name of a variable, such as MY_AGENT_KEY, and not its value")
    return text


_Text = Annotated[str, AfterValidator(_printable)]
# An agent's own words, which may hold a line break, a no-break space or a joined emoji.
_Prefix = Annotated[str, AfterValidator(_not_blank)]
_Variable = Annotated[str, AfterValidator(_variable_name)]
_List = Items[T]


class Traits(Input):
    """What an agent does its own way, to give as `Provider.traits`.

    The defaults follow the protocol. `acp-bridge verify` finds the traits that your agent needs,
    and prints them.
    """

    asking_modes: _List[_Text] = ("default", "ask", "read-only")
    """The modes that ask before an edit or a command, best first."""
    asking_options: Frozen[_Text | StrictBool] = Field(default_factory=FrozenDict)
    """The values that other options must have for it to ask. They hold until a mode is chosen."""
    safe_commands_unasked: StrictBool = False
    """Whether it runs the commands that it knows to be read-only, even in a mode that asks."""
    token_counts: Literal["turn", "process", "conversation", "last_request"] = "turn"
    """What the token counts in its reply to a prompt cover."""
    error_prefix: _Prefix | None = None
    """The words that begin a failure, if it sends one as the last piece of an answer."""
    notice_prefixes: _List[_Prefix] = ()
    """The words that begin its own remarks, if it sends them as pieces of an answer."""
    empty_turn_fails: StrictBool = False
    """Whether a turn with no text and no tool call is how it shows a failure."""
    effort_option: _Text | None = None
    """The id of the option that `effort` stands for, if its category does not say."""
    takes_any_model: StrictBool = False
    """Whether it runs any model id that is set, although it does not list it, or lists none."""
    restart_for: _List[_Text] = ()
    """The settings, such as `model` or `mode`, that it can change only in a new process."""
    option_variables: Frozen[_Variable] = Field(default_factory=FrozenDict)
    """For settings such as `model` or `mode`, the variable that gives the choice at launch."""
    commands: Frozen[CommandKind] = Field(default_factory=FrozenDict)
    """What each slash command does, by name. `*` stands for the others that it announces."""
    home_variable: _Variable | None = None
    """The variable for `Provider.home`."""
    base_url_variable: _Variable | None = None
    """The variable for `Provider.base_url`."""
    key_variables: _List[_Variable] = ()
    """The variables from which it reads an API key."""
    state_paths: _List[_Text] = ()
    """Where it writes its own files, such as `~/.my-agent`. With these it runs in the sandbox."""


_AnyTraits = TypeVar("_AnyTraits", bound=Traits)


def stated_in(traits: Traits) -> dict[str, Any]:
    """The traits that were given, as against those that were left at their defaults."""
    return {name: value for name, value in traits if name in traits.model_fields_set}


def laid_over(base: _AnyTraits, changes: Traits) -> _AnyTraits:
    """`base`, with each trait that `changes` states in place of its own."""
    return base.model_copy(update=stated_in(changes))
