"""Write a Llama model with seeded random weights, so that llama.cpp has something to run without a download."""

import struct

import numpy as np

_ALIGNMENT = 32
_UINT32, _INT32, _FLOAT32, _STRING, _ARRAY = 4, 5, 6, 8, 9
_F32, _Q8_0 = 0, 8
_SPECIAL = 3 + 256  # unknown, beginning, end, and a token for each byte


def _encoded(value):
    """Return the kind of a value, and its bytes."""
    if isinstance(value, list):
        items = [_encoded(item) for item in value]
        return _ARRAY, struct.pack("<IQ", items[0][0], len(items)) + b"".join(data for _, data in items)
    if isinstance(value, str):
        return _STRING, struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, np.int32):
        return _INT32, value.tobytes()
    return (_FLOAT32, struct.pack("<f", value)) if isinstance(value, float) else (_UINT32, struct.pack("<I", value))


def _quantised(dice, rows, columns, silent_rows=0):
    blocks = np.zeros((rows, columns // 32), [("scale", "<f2"), ("values", "i1", 32)])
    blocks["scale"][silent_rows:] = 1 / 73 / columns**0.5
    blocks["values"] = dice.integers(-127, 128, blocks["values"].shape, np.int8)
    return _Q8_0, (columns, rows), blocks.tobytes()


def write(path, seed=0, width=64, layers=2, hidden=128, heads=2, words=512):
    """Greedy sampling gives only whole words, never the end of the text."""
    dice, norm = np.random.default_rng(seed), (_F32, (width,), np.ones(width, "<f4").tobytes())
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *(f"▁w{n}" for n in range(words))]
    facts = {
        "general.architecture": "llama",
        "llama.context_length": 8192,
        "llama.embedding_length": width,
        "llama.block_count": layers,
        "llama.feed_forward_length": hidden,
        "llama.attention.head_count": heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": [0.0] * len(tokens),
        "tokenizer.ggml.token_type": list(np.int32([2, 3, 3] + [6] * 256 + [1] * words)),
    }
    tensors = {"token_embd": _quantised(dice, len(tokens), width), "output_norm": norm}
    tensors["output"] = _quantised(dice, len(tokens), width, silent_rows=_SPECIAL)
    shapes = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (width, width))
    shapes |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    for layer in range(layers):
        tensors |= {f"blk.{layer}.{name}": _quantised(dice, *shape) for name, shape in shapes.items()}
        tensors |= {f"blk.{layer}.attn_norm": norm, f"blk.{layer}.ffn_norm": norm}

    head, body = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(facts)), bytearray()
    for name, value in facts.items():
        kind, data = _encoded(value)
        head += _encoded(name)[1] + struct.pack("<I", kind) + data
    for name, (kind, shape, data) in tensors.items():
        head += _encoded(f"{name}.weight")[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, len(body))
        body += data + bytes(-len(data) % _ALIGNMENT)
    beside = path.with_suffix(".new")  # A running server has the old file mapped.
    beside.write_bytes(head + bytes(-len(head) % _ALIGNMENT) + body)
    return beside.replace(path)
