"""`--bodies`: reading them, their order, and what a report says of repeats."""

import json
import sys

import pytest

from cpulaunch.bench import doubts
from cpulaunch.bench.load import bodies
from cpulaunch.bench.load.bodies import Body, Rotation
from cpulaunch.bench.measure import Measure, Sample
from cpulaunch.errors import UsageError
from tests.support.running import PATIENCE, ROOT, free_ports

FIRST, SECOND = '{"text": "é\u2028"}', '{"text": "b"}'


@pytest.mark.parametrize("layout", ["{}\n{}\n", "{}\n{}", "\ufeff{}\r\n{}\r\n", "\n{}\n \n\n{}\n\n", "{}\r{}\r"])
def test_a_file_gives_its_lines_however_it_was_saved(tmp_path, layout):
    (tmp_path / "a.jsonl").write_bytes(layout.format(FIRST, SECOND).encode())
    assert bodies.read(str(tmp_path / "a.jsonl")) == [(one.encode(), "application/json") for one in (FIRST, SECOND)]


def test_a_folder_gives_its_files_as_they_are_each_with_its_own_type(tmp_path):
    files = {"a.png": b"\x89\r\n", "cats/b.json": b"{\n}\n", ".DS_Store": b"x", ".git/c": b"x", "empty": b""}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert bodies.read(str(tmp_path)) == [(b"\x89\r\n", "image/png"), (b"{\n}\n", "application/json")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        (b"\n \n", "holds no body"),
        ("a\n".encode("utf-16"), "not UTF-8"),
        (b"{}\n[\n  {}\n]\n", "line 2 is not a whole JSON document"),
        (b"1\n" * 4, "limit of 3 bodies"),
        (b"a" * (1 << 20) + b"a", "limit of 1 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(bodies, "MOST_BYTES", 1 << 20)
    monkeypatch.setattr(bodies, "MOST_BODIES", 3)
    if content:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        bodies.read(str(tmp_path / "a.json"))


def test_the_order_follows_from_the_seed_and_repeats_a_body_only_after_all():
    sample = [Body(b"%d" % number, "") for number in range(20)]
    rotations = [Rotation(sample, seed) for seed in (1, 1, 2)]
    first, same, other = ([rotation.take() for _ in range(25)] for rotation in rotations)
    assert (first == same, first == other, sorted(first[:20]) == sorted(sample)) == (True, False, True)
    assert (rotations[0].sent, rotations[0].repeated) == (25, 5)


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        (Measure(), []),
        (Measure(body_sha256="a"), [("one-body", "a cache in the server would inflate", True)]),
        (Measure(body_sha256="a", bodies=500), [("repeated-bodies", "100 of 400 requests (25%) repeated", False)]),
        (Measure(body_sha256="a", bodies=300), [("bodies-used-up", "give --bodies at least 400", True)]),
    ],
)
def test_a_report_says_how_often_a_body_was_repeated(measure, expected):
    samples = [Sample(1, 1, bodies_sent=400, bodies_repeated=100) if measure.bodies else Sample(1, 1)]
    for note, (code, text, warning) in zip(doubts.body_notes(measure, samples), expected, strict=True):
        assert (note.code, text in str(note), note.warning) == (code, True, warning)


@pytest.mark.slow
def test_a_server_that_caches_is_measured_by_its_new_texts_and_no_report_holds_one(bench, tmp_path):
    (tmp_path / "texts.jsonl").write_text("".join(f'{{"text": "hush {number}"}}\n' for number in range(5000)))
    port, reports = free_ports(), ("--markdown", "out.md", "--svg", "out.svg")
    options = "--request", "POST /", "--bodies", "texts.jsonl", "--max-latency", "2s", "--rate", 5, "--budget", 16
    server = sys.executable, ROOT / "tests/support/queue_server.py", port, 0.025, "cache"
    arguments = "--rounds", 1, *options, *reports, "--listen", f"127.0.0.1:{port}", "--env", "LOG=log", *server
    document, shown = bench(*arguments, verb="tune", cwd=tmp_path, timeout=3 * PATIENCE)
    assert 0 < document["capacity"] < 45  # The server sleeps, so no machine can make it faster.
    assert (document["sizing"]["cores"], document["sizing"]["measured"]) == (1, True)
    assert (shown.startswith("1 core for 5 requests/s"), "(0%) repeated a body" in shown) == (True, True)
    assert "--ninstances 1 --ncores-per-instance 1 --" in shown.splitlines()[-1]
    _, headers, sent, _ = zip(*map(json.loads, (tmp_path / "log").read_text().splitlines()), strict=True)
    assert (len(set(sent)), headers[0]["content-type"]) == (len(sent), "application/json")
    assert [path.name for path in tmp_path.glob("out.*") if "hush" in path.read_text()] == []
