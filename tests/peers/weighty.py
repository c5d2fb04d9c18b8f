"""A program that knows nothing of cpulaunch: it loads models, and reports what it got. Also makes the models."""

import hashlib
import itertools
import json
import os
import sys

import numpy

WIDTH = 1024


def number(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)


def field(tag, value):
    """Encode one protobuf field."""
    if isinstance(value, int):
        return number(tag << 3) + number(value)
    body = value.encode() if isinstance(value, str) else value
    return number(tag << 3 | 2) + number(len(body)) + body


def pair(tag, key, value):
    return field(tag, field(1, key) + field(2, str(value)))


def matrix(name, width):
    shape = field(1, field(2, "batch")) + field(1, field(1, width))
    return field(1, name) + field(2, field(1, field(1, 1) + field(2, shape)))


def write_model(path, seed=0, external=False, widths=(WIDTH, 1101, 301, 33, 17), operator="Relu"):
    """Write 6 MB of dense layers. Their odd sizes leave the tensors unaligned if they are saved end to end."""
    random, graph, data, last = numpy.random.default_rng(seed), b"", b"", "x"
    for layer, shape in enumerate(itertools.pairwise(widths)):
        for name, dimensions in (f"w{layer}", shape), (f"b{layer}", shape[1:]):
            values = random.standard_normal(dimensions, numpy.float32).tobytes()
            tensor = b"".join(field(1, size) for size in dimensions) + field(2, 1) + field(8, name)
            if external:
                tensor += pair(13, "location", "data") + pair(13, "offset", len(data))
                tensor += pair(13, "length", len(values)) + field(14, 1)
                data += values
            else:
                tensor += field(9, values)
            graph += field(5, tensor)
        for kind, operands in ("MatMul", [f"w{layer}"]), ("Add", [f"b{layer}"]), (operator, []):
            inputs = b"".join(field(1, name) for name in [last, *operands])
            last = f"{kind}{layer}"
            graph += field(1, inputs + field(2, last) + field(4, kind))
    graph += field(2, "layers") + field(11, matrix("x", widths[0])) + field(12, matrix(last, widths[-1]))
    path.write_bytes(field(1, 8) + field(7, graph) + field(8, field(2, 13)) + pair(14, "author", "tests"))
    if external:
        path.with_name("data").write_bytes(data)
    return path


def options(*entries, **fields):
    made = onnxruntime.SessionOptions()
    for entry in entries:
        made.add_session_config_entry(*entry)
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def mapped_files():
    with open("/proc/self/maps") as maps:
        return sorted({line.split(None, 5)[5].strip() for line in maps if "/weights/" in line})


def report(session):
    (output,) = session.run(None, {"x": numpy.random.default_rng(0).standard_normal((3, WIDTH), numpy.float32)})
    shown = {
        "output": hashlib.sha256(output).hexdigest(),
        "arguments": [str(argument) for argument in session.get_inputs() + session.get_outputs()],
        "metadata": [session.get_modelmeta().graph_name, session.get_modelmeta().custom_metadata_map],
        "providers": session.get_providers(),
        "level": int(session.get_session_options().graph_optimization_level),
        "path": session._model_path,  # Libraries such as optimum read it.
    }
    rank = int(os.environ.get("CPULAUNCH_WORKER_RANK", "0"))
    os.write(1, json.dumps({"rank": rank, "shown": shown, "mapped": mapped_files()}).encode() + b"\n")


def load(*arguments, **keywords):
    report(onnxruntime.InferenceSession(*arguments, **keywords))


if __name__ == "__main__":
    import onnxruntime

    exec(sys.argv[1])
