"""One call of gRPC's health service, written out as HTTP/2 frames."""

import struct

NAME, ACTION = "gRPC", "the gRPC health check of"
CLOSES_AFTER_ANSWER = False

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _GO_AWAY = 0, 1, 3, 4, 7
_END_STREAM, _END_HEADERS = 1, 4
_FRAME_HEAD = 9
_METHOD = "/grpc.health.v1.Health/Check"
_STATUSES = {1: "SERVING", 2: "NOT_SERVING"}


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def request(path: str) -> bytes:
    """Return the frames of one call. The path `/` asks about the whole server, and `/NAME` about that service."""
    service = path.removeprefix(_METHOD).removeprefix("/").encode()
    message = b"\x0a" + _varint(len(service)) + service if service else b""
    headers = {":method": "POST", ":scheme": "http", ":path": _METHOD, ":authority": "localhost"}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    block = "".join(f"\0{len(name):c}{name}{len(value):c}{value}" for name, value in headers.items())  # HPACK literals
    opening = _PREFACE + _frame(_SETTINGS, 0, 0, b"") + _frame(_HEADERS, _END_HEADERS, 1, block.encode())
    return opening + _frame(_DATA, _END_STREAM, 1, struct.pack(">BI", 0, len(message)) + message)


def read(answer: bytes) -> tuple[bool, str] | None:
    """Return whether the server is healthy and what it said, or None if it has yet to finish."""
    message = b""
    while len(answer) >= (end := _FRAME_HEAD + int.from_bytes(answer[:3], "big")):
        kind, flags, payload, answer = answer[3], answer[4], answer[_FRAME_HEAD:end], answer[end:]
        message += payload if kind == _DATA else b""
        if kind in (_RESET, _GO_AWAY) or (kind in (_DATA, _HEADERS) and flags & _END_STREAM):
            if not message:
                return False, "an error, as when the server has no such health service"
            status = message[6] if len(message) > 6 else 0  # after the length and the field's number
            return status == 1, _STATUSES.get(status, "UNKNOWN")
    return None
