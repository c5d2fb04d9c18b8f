"""Find and move the tensors that an ONNX model keeps in other files. The program's Python need not have protobuf."""

from __future__ import annotations

import io
import os
from typing import BinaryIO, Callable, Iterator

# The fields of onnx.proto that lead to a tensor: in each kind of message, their numbers and kinds.
_ROUTES: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_EXTERNAL_DATA, _KEY, _VALUE = 13, 1, 2
_NUMBER, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}

_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20


def _read_number(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)
        if not byte:
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise ValueError("not an ONNX model")


def _encode_number(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _encode_field(number: int, body: bytes) -> bytes:
    return _encode_number(number << 3 | _SIZED) + _encode_number(len(body)) + body


def _read(stream: BinaryIO, start: int, end: int) -> bytes:
    stream.seek(start)
    return stream.read(end - start)


def _fields(stream: BinaryIO, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield the number, start, start of the body and end of each string or message in a message."""
    while position < end:
        start = stream.seek(position)
        number, encoding = divmod(_read_number(stream), 8)
        if encoding == _SIZED:
            size = _read_number(stream)
        elif encoding == _NUMBER:
            _read_number(stream)
            size = 0
        elif encoding in _FIXED_SIZES:
            size = _FIXED_SIZES[encoding]
        else:
            raise ValueError("not an ONNX model")
        body = stream.tell()
        position = body + size
        if position > end:
            raise ValueError("not an ONNX model")
        if encoding == _SIZED:
            yield number, start, body, position


def _read_pair(stream: BinaryIO, start: int, end: int) -> tuple[str, str]:
    texts = {number: os.fsdecode(_read(stream, body, stop)) for number, _, body, stop in _fields(stream, start, end)}
    return texts.get(_KEY, ""), texts.get(_VALUE, "")


def _locations(stream: BinaryIO, kind: str, start: int, end: int) -> Iterator[str]:
    for number, _, body, stop in _fields(stream, start, end):
        if kind == "tensor" and number == _EXTERNAL_DATA:
            key, value = _read_pair(stream, body, stop)
            if key == "location":
                yield value
        elif number in _ROUTES.get(kind, ()):
            yield from _locations(stream, _ROUTES[kind][number], body, stop)


def data_files(model: BinaryIO) -> list[str]:
    """Return the names of a model's external data files, relative to its folder."""
    return sorted(set(_locations(model, "model", 0, model.seek(0, os.SEEK_END))))


def _move_tensor(tensor: bytes, name: str, move: Callable[[int, int], int]) -> bytes:
    stream, kept, position, pairs = io.BytesIO(tensor), [], 0, {}
    for number, start, body, stop in _fields(stream, 0, len(tensor)):
        if number == _EXTERNAL_DATA:
            key, value = _read_pair(stream, body, stop)
            pairs[key] = value
            kept.append(tensor[position:start])
            position = stop
    kept.append(tensor[position:])
    for key, value in pairs.items():
        if key == "location":
            value = name
        elif key == "offset":
            value = str(move(int(value), int(pairs["length"])))
        elif key.startswith("prepacked"):  # such as "MatMul+1339|4096;589824;0", with a part for each buffer
            label, *buffers = value.split("|")
            for index, buffer in enumerate(buffers):
                offset, length, checksum = buffer.split(";")
                buffers[index] = f"{move(int(offset), int(length))};{length};{checksum}"
            value = "|".join([label, *buffers])
        pair = _encode_field(_KEY, os.fsencode(key)) + _encode_field(_VALUE, os.fsencode(value))
        kept.append(_encode_field(_EXTERNAL_DATA, pair))
    return b"".join(kept)


def _move_tensors(message: bytes, kind: str, name: str, move: Callable[[int, int], int]) -> bytes:
    if kind == "tensor":
        return _move_tensor(message, name, move)
    pieces, position = [], 0
    for number, start, body, stop in _fields(io.BytesIO(message), 0, len(message)):
        if number in _ROUTES[kind]:
            moved = _move_tensors(message[body:stop], _ROUTES[kind][number], name, move)
            pieces += [message[position:start], _encode_field(number, moved)]
            position = stop
    return b"".join([*pieces, message[position:]])


def align(model: bytes, source: BinaryIO, target: BinaryIO) -> bytes:
    """Copy the data that ONNX Runtime saved for a model to aligned offsets, and return the model for that copy.

    It saves small tensors end to end, yet its kernels read packed ones with instructions that fault unless aligned.
    """

    def move(offset: int, length: int) -> int:
        step = _HUGE_PAGE if length >= _HUGE_PAGE else _ALIGNMENT
        moved = target.seek(-target.tell() % step, os.SEEK_CUR)
        source.seek(offset)
        while length:
            block = source.read(min(length, _HUGE_PAGE))
            if not block:
                raise OSError("the weights were saved only in part")
            length -= target.write(block)
        return moved

    return _move_tensors(model, "model", os.path.basename(target.name), move)
