import pytest

from cpulaunch.mapping import rules
from cpulaunch.mapping.rules import Intake, Run, Verdict

KILL, SEGV = 137, 139


@pytest.mark.parametrize(
    ("last_size", "seconds", "waiting", "size"),
    [(1, 0.0001, 4000, 2), (64, 0.0001, 4000, 64), (64, 0.01, 4000, 1), (64, 0.0001, 320, 10), (64, 0.0001, 12, 1)],
)
def test_only_a_quick_worker_gets_several_lines_and_not_at_the_end(last_size, seconds, waiting, size):
    assert rules.portion_size(10_000, last_size, seconds, waiting, workers=2) == size
    assert rules.portion_size(100, last_size, seconds, waiting, workers=2) == 1


@pytest.mark.parametrize(
    ("worker", "other", "waits"),
    [
        (Intake(2, True), Intake(1, True), True),
        (Intake(1, True), Intake(1, True), False),
        (Intake(2, False), Intake(1, True), False),
        (Intake(2, True), Intake(1, False), False),
    ],
)
def test_workers_that_only_read_take_turns(worker, other, waits):
    assert rules.must_wait(worker, [worker, other]) is waits


@pytest.mark.parametrize(
    ("run", "verdict", "keeps_held"),
    [
        (Run(0, 9, 9, held=2, saw_end=True), Verdict.FINISHED, True),
        (Run(KILL, 9, 9, held=2), Verdict.FINISHED, True),
        (Run(0, 0, 0), Verdict.NEVER_READ, True),
        (Run(0, 9, 8, held=2, saw_end=True, keeps_pace=True), Verdict.TOO_FEW_ANSWERS, False),
        (Run(1, 9, 8, held=2, keeps_pace=True), Verdict.TRY_AGAIN, True),
        (Run(1, 9, 7, held=2, keeps_pace=True), Verdict.TRY_AGAIN, False),
        (Run(1, 9, 8, held=2, saw_end=True, keeps_pace=True), Verdict.TRY_AGAIN, False),
        (Run(1, 9, 8, held=2), Verdict.TRY_AGAIN, False),
        (Run(1, 9, 9, held=1), Verdict.TRY_AGAIN, False),
        (Run(SEGV, 9, 9, held=1, saw_end=True), Verdict.FAILED_AFTER_ANSWERING, True),
        (Run(1, 1, 0), Verdict.TRY_AGAIN, False),
        (Run(1, 2, 1, saw_end=True, strikes=1), Verdict.TRY_AGAIN, False),
        (Run(SEGV, 1, 0, saw_end=True, strikes=1), Verdict.LINE_FAILED, False),
        (Run(1, 1, 1, held=1, saw_end=True, strikes=1), Verdict.FAILED_AFTER_ANSWERING, True),
        (Run(1, 1, 1, held=1, saw_end=True, strikes=1, prints_errors=True), Verdict.LINE_FAILED, False),
        (Run(KILL, 1, 0, saw_end=True, strikes=2), Verdict.TRY_AGAIN, False),
        (Run(KILL, 1, 0, saw_end=True, strikes=3), Verdict.LINE_FAILED, False),
    ],
)
def test_what_the_end_of_a_worker_means(run, verdict, keeps_held):
    assert (rules.judge(run), rules.keeps_held_answers(run)) == (verdict, keeps_held)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, True), ({"status": SEGV}, False), ({"saw_end": False}, False), ({"has_unchecked": False}, False)],
)
def test_only_an_error_status_at_the_end_may_stand_for_a_skipped_line(changes, expected):
    assert rules.may_have_skipped(Run(5, 9, 8, saw_end=True, has_unchecked=True)._replace(**changes)) is expected
