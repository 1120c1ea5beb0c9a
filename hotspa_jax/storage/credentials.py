"""Takes credentials out of a message, which a log or a report may keep."""

import os
import re

_VARIABLES = re.compile(r"\w+_(ACCESS_KEY|ACCESS_KEY_ID|API_KEY|TOKEN)")  # that hold one
_USER = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!\d+/)\S*|[^\s/@]+)@")  # a secret key may have slashes, unlike a port
_QUERY = re.compile(r"(://\S*?)\?[\w-]+=[^\s'\"]*")
SHORTEST = 8  # characters of a value that is taken for a credential


def without_credentials(text: str) -> str:
    """Hide the values of variables that hold a key, and the user, password and query of any address.

    A client names the address of its server or of a signed download, and a server may repeat a key in its refusal.
    """
    for name, value in os.environ.items():
        if _VARIABLES.fullmatch(name) and len(key := value.strip()) >= SHORTEST:
            text = text.replace(key, f"${name}")
    return _QUERY.sub(r"\1?***", _USER.sub("***@", text))
