"""Keep values that may be secrets out of text that the launcher repeats."""

import re
from collections.abc import Iterable, Iterator, Sequence

HIDDEN = "[hidden]"
_SHORTEST = 4  # A shorter value is no secret, and hiding it would garble the text.
_SECRET_OPTIONS = {"--header": ":", "--env": "="}  # what ends the name in each


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    """Replace each value, and each word of one, wherever it occurs.

    >>> without_secrets("bad token s3cr3t in 1 of 2", ["Bearer s3cr3t", "1"])
    'bad token [hidden] in 1 of 2'
    """
    parts = {part for secret in secrets for part in (secret, *re.split(r"""[\s;,="\\]+""", secret))}
    longest_first = sorted((part for part in parts if len(part) >= _SHORTEST), key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), HIDDEN, text) if longest_first else text


def without_option_values(words: Sequence[str]) -> Iterator[str]:
    """Yield a command line with only the name of each `--header` and `--env`.

    >>> list(without_option_values(["--header", "Key: abc", "--env=A=b", "-n", "2"]))
    ['--header', 'Key:[hidden]', '--env=A=[hidden]', '-n', '2']
    """
    for before, word in zip(("", *words), words, strict=False):
        flag, _, value = word.partition("=")
        if before in _SECRET_OPTIONS:
            yield _name_only(before, word)
        else:
            yield f"{flag}={_name_only(flag, value)}" if flag in _SECRET_OPTIONS and value else word


def _name_only(flag: str, value: str) -> str:
    name, separator, _ = value.partition(_SECRET_OPTIONS[flag])
    return f"{name}{separator}{HIDDEN}" if separator else value
