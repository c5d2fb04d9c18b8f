"""Merge pages in Prometheus's text format into one, where each series has a `worker` label. Pure."""

import re
from collections.abc import Iterable

_NAME = rb"[a-zA-Z_:][a-zA-Z0-9_:]*"
_LABEL = re.compile(rb'\s*([a-zA-Z_]\w*)\s*=\s*("(?:[^"\\]|\\.)*")\s*,?\s*')
_VALUE = rb"[-+]?(?:[\d.]+(?:e[-+]?\d+)?|inf|nan)(?: +-?\d+)?"  # and perhaps a time
_SAMPLE = re.compile(rb'(%s)(?:\s*\{((?:[^"}]|"(?:[^"\\]|\\.)*")*)\}\s*|\s+)(%s)' % (_NAME, _VALUE), re.IGNORECASE)
_COMMENT = re.compile(rb"#\s*(HELP|TYPE)\s+(%s)\b.*" % _NAME)
_SUFFIXES = b"", b"_bucket", b"_sum", b"_count"

# By name: the HELP and TYPE lines, and the samples.
Families = dict[bytes, tuple[dict[bytes, bytes], list[bytes]]]


def labelled(page: bytes, rank: int) -> Families:
    """Parse a page and label it, or raise ValueError. A worker's own `worker` label becomes `exported_worker`."""
    families: Families = {}
    described = b""
    for line in filter(None, map(bytes.strip, page.split(b"\n"))):
        if comment := _COMMENT.fullmatch(line):
            described = comment[2]
            families.setdefault(described, ({}, []))[0][comment[1]] = line
        elif sample := _SAMPLE.fullmatch(line):
            name, own = sample[1], _LABEL.findall(sample[2] or b"")
            labels = [b'worker="%d"' % rank]
            labels += [b"%s=%s" % (b"exported_worker" if key == b"worker" else key, value) for key, value in own]
            family = described if name in (described + suffix for suffix in _SUFFIXES) else name
            families.setdefault(family, ({}, []))[1].append(b"%s{%s} %s" % (name, b",".join(labels), sample[3]))
        elif not line.startswith(b"#"):
            raise ValueError(f"{line[:40].decode(errors='replace')!r} is not a line of Prometheus's text format")
    return families


def merged(pages: Iterable[Families]) -> bytes:
    """Join pages so that each family stands in one place and is described once, as the format demands."""
    whole: Families = {}
    for families in pages:
        for name, (comments, samples) in families.items():
            known, lines = whole.setdefault(name, ({}, []))
            known |= comments
            lines += samples
    return b"".join(line + b"\n" for comments, samples in whole.values() for line in (*comments.values(), *samples))
