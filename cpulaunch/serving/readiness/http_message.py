"""Write the request of `--request` as bytes, and read its answer. Pure."""

import re
from typing import NamedTuple

from cpulaunch.core.http_request import HttpRequest
from cpulaunch.serving.exchange import HOST, without_interim_answers

_EXPECT_A_BODY = "POST", "PUT", "PATCH"
_LOOKED_AT = 1 << 17  # of an answer: its head, and the start of its body
_HEAD = re.compile(rb"HTTP/1\.[01] ([0-9]{3}).*\n((?:[^\r\n].*\n)*)\r?\n")
_LAST_CHUNK = re.compile(rb"\n0+\r?\n(?:[^\r\n].*\n)*\r?\n\Z")


class Response(NamedTuple):
    """An answer, as far as it has come. `is_whole` is None if only the connection's end can tell."""

    status: int
    text: str  # the start of its body
    is_whole: bool | None


def encode(request: HttpRequest) -> bytes:
    """Return the request with the headers that the benchmark's client adds too."""
    headers = {"Host": HOST.encode(), "Accept-Encoding": b"identity"}
    if (request.body is not None or request.method in _EXPECT_A_BODY) and "Transfer-Encoding" not in request.headers:
        headers["Content-Length"] = b"%d" % len(request.body or b"")
    lines = [b"%s: %s\r\n" % (name.encode(), value) for name, value in {**headers, **request.headers}.items()]
    return b"".join([f"{request.method} {request.path} HTTP/1.1\r\n".encode(), *lines, b"\r\n", request.body or b""])


def decode(answer: bytes | bytearray, method: str) -> Response | None:
    """Return the answer so far, or None until it has a whole head."""
    start = without_interim_answers(bytes(answer[:_LOOKED_AT]))
    if not (head := _HEAD.match(start)):
        return None
    status, body, is_whole = int(head[1]), start[head.end() :], None
    if method == "HEAD" or status in (101, 204, 304):
        is_whole = True
    elif re.search(rb"(?im)^transfer-encoding:.*chunked", head[2]):
        is_whole = bool(_LAST_CHUNK.search(bytes(answer[-1024:])))
        body = re.sub(rb"(?:\A|\r\n)[0-9a-fA-F]+\r\n", b"", body)
    elif length := re.search(rb"(?im)^content-length:[ \t]*([0-9]{1,18})", head[2]):
        is_whole = len(body) + max(0, len(answer) - _LOOKED_AT) >= int(length[1])
    return Response(status, body.decode(errors="replace"), is_whole)
