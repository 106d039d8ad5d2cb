"""Triggers that make each kind of write fail, in the middle of its transaction.

Each counts in a sequence, since that is not rolled back with the write that it refuses.
"""

import re
from collections import Counter

from tests.postgres import execute

STEPS = {
    "create": "INSERT ON acp_bridge_sessions",
    "save": "UPDATE OF record ON acp_bridge_sessions",
    "acquire": "UPDATE OF fence ON acp_bridge_sessions",
    "renew_or_release": "UPDATE OF expires ON acp_bridge_sessions",
    "delete": "DELETE ON acp_bridge_sessions",
    "message": "INSERT ON acp_bridge_messages",
    "file": "INSERT ON acp_bridge_files",
    "log": "INSERT ON acp_bridge_log",
    "accept_turn": "INSERT ON acp_bridge_turns",
    "advance_turn": "UPDATE ON acp_bridge_turns",
    "add_call": "INSERT ON acp_bridge_calls",
    "claim_call": "UPDATE OF request ON acp_bridge_calls",
    "answer_call": "UPDATE OF reply ON acp_bridge_calls",
    "remove_call": "DELETE ON acp_bridge_calls",
}

_FUNCTION = """
CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF nextval('refuse_' || TG_ARGV[0]) IN (-1, 0) THEN
        RAISE 'refused % in %', TG_ARGV[0], current_database();
    END IF;
    RETURN NULL;
END $$;
"""


def prepare(url):
    """Nothing is refused until `arm`."""
    triggers = [
        f"CREATE SEQUENCE refuse_{step} MINVALUE -10 START 1;"
        f" CREATE TRIGGER refuse_{step} AFTER {event}"
        f" FOR EACH ROW EXECUTE FUNCTION refuse('{step}');"
        for step, event in STEPS.items()
    ]
    execute(url, _FUNCTION + "".join(triggers))


def arm(url, chance):
    """Of each kind, the next write fails, or two in a row of the next few."""
    settings = [f"setval('refuse_{step}', {-chance.randint(1, 4)})" for step in STEPS]
    execute(url, f"SELECT {', '.join(settings)}")


def counted(postgres, url):
    """How often each kind was refused, by the server's log."""
    pattern = rf"ERROR: +refused (\w+) in {url.rpartition('/')[2]}$"
    return dict(Counter(re.findall(pattern, postgres.log.read_text(errors="replace"), re.M)))
