"""Merge pages in Prometheus's text format or in OpenMetrics into one page in the text format. Pure."""

import io
import re
from collections.abc import Iterator

_NAME = rb"[a-zA-Z_:][a-zA-Z0-9_:]*"
_LABEL = re.compile(rb'([a-zA-Z_]\w*)\s*=\s*("[^"\\]*(?:\\.[^"\\]*)*")')
_NUMBER = rb"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_SAMPLE = re.compile(
    rb"(?P<name>%s)(?:\s*\{\s*(?P<labels>(?:%s\s*(?:,\s*)?)*)\}\s*|\s+)" % (_NAME, _LABEL.pattern)
    + rb"(?P<value>%s|[-+]?inf(?:inity)?|nan)(?:\s+(?P<time>%s))?" % (_NUMBER, _NUMBER)
    + rb"(?:\s+#\s*\{.*)?",  # an exemplar, which the text format cannot hold
    re.IGNORECASE,
)
_COMMENT = re.compile(rb"#\s*(HELP|TYPE)\s+(%s)(?:\s+(.*))?" % _NAME)
_ESCAPE = re.compile(rb"\\.?")
_HELP_ESCAPES = {b"\\\\": b"\\\\", b"\\n": b"\\n", b'\\"': b'"'}
_LONGEST_LINE = 1 << 18  # A line is parsed in one step.

# For each type of family: the endings of its samples' names, and the type that each has in the text format.
_TYPES = {
    b"counter": {b"": b"counter", b"_total": b"counter", b"_created": b"gauge"},
    b"gauge": {b"": b"gauge"},
    b"histogram": {b"_bucket": b"histogram", b"_sum": b"histogram", b"_count": b"histogram", b"_created": b"gauge"},
    b"summary": {b"": b"summary", b"_sum": b"summary", b"_count": b"summary", b"_created": b"gauge"},
    b"gaugehistogram": {b"_bucket": b"histogram", b"_gsum": b"gauge", b"_gcount": b"gauge"},
    b"info": {b"": b"gauge", b"_info": b"gauge"},
    b"stateset": {b"": b"gauge"},
}

# By name: the HELP and TYPE lines, and the lines of the samples.
Families = dict[bytes, tuple[bytes, bytearray]]
_Comments = dict[tuple[bytes, bytes], bytes]  # by HELP or TYPE, and the name


def parse(page: bytes, rank: int | None, families: Families) -> Iterator[None]:
    """Add a page to `families`, pausing after each line, or raise ValueError. A rank becomes the label `worker`."""
    is_open_metrics = page[-64:].rstrip().endswith(b"# EOF")
    comments: _Comments = {}
    samples_of: dict[bytes, bytearray] = {}  # by a sample's name
    for line in _lines(page):
        if sample := _SAMPLE.fullmatch(line):
            name = sample["name"]
            if name not in samples_of:
                family, description = _family_of(name, comments)
                samples_of[name] = families.setdefault(family, (description, bytearray()))[1]
            labels, time = _labels(sample["labels"] or b"", rank), _milliseconds(sample["time"], is_open_metrics)
            samples_of[name] += b"%s%s %s%s\n" % (name, labels, sample["value"], time)
        elif comment := _COMMENT.fullmatch(line):
            comments[comment[1], comment[2]] = comment[3] or b""
        elif line and not line.startswith(b"#"):
            raise ValueError(f"{line[:40].decode(errors='replace')!r} is not a line of Prometheus's text format")
        yield


def _lines(page: bytes) -> Iterator[bytes]:
    for line in io.BytesIO(page):
        if len(line) > _LONGEST_LINE:
            raise ValueError(f"its page has a line of over {_LONGEST_LINE >> 10} KiB")
        yield line.strip()


def _family_of(name: bytes, comments: _Comments) -> tuple[bytes, bytes]:
    """Return the name of a sample's family in the text format, and that family's HELP and TYPE lines."""
    described, kind = name, b"untyped"
    for stem in name, name.rpartition(b"_")[0]:
        if found := _TYPES.get(comments.get((b"TYPE", stem), b"").lower(), {}).get(name[len(stem) :]):
            described, kind = stem, found
            break
    family = described if kind in (b"histogram", b"summary") else name
    text = _ESCAPE.sub(lambda one: _HELP_ESCAPES.get(one[0], b"\\" + one[0]), comments.get((b"HELP", described), b""))
    return family, (b"# HELP %s %s\n" % (family, text) if text else b"") + b"# TYPE %s %s\n" % (family, kind)


def _labels(own: bytes, rank: int | None) -> bytes:
    """Return a sample's labels in braces. Beside a rank, a worker's own `worker` becomes `exported_worker`."""
    pairs = _LABEL.findall(own)
    if rank is not None:
        renamed = [(b"exported_worker" if key == b"worker" else key, value) for key, value in pairs]
        pairs = [(b"worker", b'"%d"' % rank), *renamed]
    return b"{%s}" % b",".join(map(b"=".join, pairs)) if pairs else b""


def _milliseconds(time: bytes | None, is_in_seconds: bool) -> bytes:
    """Return a sample's time as the text format writes it, with the space before it."""
    if time is None:
        return b""
    milliseconds = float(time) * (1000 if is_in_seconds else 1)
    if abs(milliseconds) >= 1 << 63:
        raise ValueError(f"the timestamp {time[:40].decode()} is out of range")
    return b" %d" % round(milliseconds)


def merged(pages: list[Families]) -> Iterator[bytes | bytearray]:
    """Yield the parts of one page, on which each family stands in one place and is described once.

    This empties the pages as it goes, because freeing a large one at once would take long.
    """
    for index, families in enumerate(pages):
        for name in list(families):
            yield from families.pop(name)
            yield from (later.pop(name)[1] for later in pages[index + 1 :] if name in later)
