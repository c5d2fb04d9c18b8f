"""The request of `--request`, `--body` and `--header`, for a launch and for a benchmark."""

from collections.abc import Mapping
from typing import NamedTuple


class HttpRequest(NamedTuple):
    """A request to send. It prints without its headers and body, which may hold secrets."""

    method: str
    path: str
    headers: Mapping[str, bytes]
    body: bytes | None
    secrets: tuple[str, ...] = ()  # the values of the headers that the user gave

    def __repr__(self) -> str:
        return f"{self.method} {self.path}"
