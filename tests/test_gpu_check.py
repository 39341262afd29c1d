"""The one command for a machine with a GPU."""

from benchmarks.gpu_check import Stage, check, stages


def test_a_stage_that_fails_or_hangs_stops_no_other_and_each_is_reported_at_once(tmp_path):
    report = tmp_path / "new" / "check.md"
    reread = f"print(open({str(report)!r}).read().count('## '), 'stages so far')"
    chosen = [
        Stage("Stuck", 0.2, ["-c", "import time; time.sleep(60)"]),
        Stage("Broken", 60, ["-c", "import a_missing_package"]),
        Stage("Sound", 0, ["-c", reread]),  # in the time that is left over
    ]
    assert not check(chosen, report)
    text = report.read_text()
    for words in ("Broken: failed", "a_missing_package", "Stuck: ran out of time", "Sound: passed"):
        assert words in text
    assert "2 stages so far" in text
    assert check([chosen[2]._replace(seconds=60)], report)


def test_the_limits_add_up_to_under_eight_minutes():
    assert sum(stage.seconds for stage in stages("cuda", "")) < 8 * 60
