import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotspa_jax.checkpoint.starts import Start, add_start
from hotspa_jax.cli import main
from hotspa_jax.dispatch.assignment import PlacedRow
from hotspa_jax.distributed.restarts import Failure
from hotspa_jax.meshes.lanes import RowShape
from hotspa_jax.monitor.timeline import timeline
from hotspa_jax.tools.report import history
from hotspa_jax.tools.report.charts import POINTS, Series, lines, short, step_axis
from hotspa_jax.tools.report.timeline import Run, divide
from tests import tiny

pytestmark = pytest.mark.filterwarnings("error")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self._texts = source, [], []
        self.feed(source)
        self.text = " ".join(" ".join(self._texts).split())
        self.readings = [dict(json.loads(a["data-readings"])) for _, a in self.tags if "data-readings" in a]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.lasttag not in ("style", "script"):
            self._texts.append(text)


def step(number, **changes):
    buckets = [{"max_len": 16, "documents": 3, "rows": 2}, {"max_len": 64, "documents": 1, "rows": 1}]
    usual = {"loss": 6 / number, "seconds": 0.5, "tokens": 100, "targets": 96, "padding": 0.25, "compiles": 0}
    return {"step": number, "buckets": buckets} | usual | changes


def timed(number, *buckets):
    keys = "max_len", "strategy", "seconds", "switch_seconds"
    entries = [dict(zip(keys, bucket, strict=True), documents=2) for bucket in buckets]
    return step(number, buckets=entries, reduce_seconds=0.25, update_seconds=0.5)


def row(degree, documents, seconds):
    return PlacedRow([0] * documents, RowShape(degree, 16 * degree, degree), seconds)


def with_timelines(record, ends, lanes):
    """Every bucket gets these, with a lane for each device. The last bucket ran first."""
    ends = np.array(ends)
    for order, bucket in enumerate(reversed(record["buckets"])):
        bucket |= {"idle": 1 - ends.mean(), "timeline": {"order": order} | timeline(ends, np.arange(len(ends)), lanes)}
    return record


def boxes(page):
    """Each block's left, width, top and height, with its reading."""
    drawn = [a for tag, a in page.tags if tag == "div" and "data-reading" in a]
    return [(*map(float, re.findall(r"[\d.]+", a["style"])), a["data-reading"]) for a in drawn]


def idle_area(page):
    """As a percentage of the plot."""
    paths = "".join(a["d"] for tag, a in page.tags if tag == "path" and a["class"] == "idle")
    left, top, right, bottom = np.array(re.findall(r"M(.*?),(.*?)H(.*?)V(.*?)H", paths), float).T
    return ((right - left) * (bottom - top)).sum() / 100


def write(folder, steps, tail=b""):
    (folder / "metrics.jsonl").write_bytes("".join(json.dumps(line) + "\n" for line in steps).encode() + tail)


def report(folder):
    assert main(["report", str(folder)]) == 0
    page = Page((folder / "report.html").read_text(encoding="utf-8"))
    assert not re.search(r"\b(nan|inf|None)\b", page.source)
    return page


def test_the_summary_and_the_charts_hold_the_runs_numbers(tmp_path):
    write(tmp_path, [step(1, seconds=9, compiles=4), step(2, eval_loss=2.0, eval_targets=7), step(3, padding=0.1)])
    page = report(tmp_path)
    assert "Loss 2.000 from 6.000 Held-out loss 2.000 perplexity 7.389 Tokens 300 in 10 s of steps" in page.text
    assert "Tokens a second 200 median Padding 20.0%" in page.text
    loss, throughput, padding = (list(chart.values()) for chart in page.readings)
    assert loss == ["step 1\nTraining 6", "step 2\nTraining 3\nHeld out 2", "step 3\nTraining 2"]
    assert throughput == ["step 2\nThroughput 200", "step 3\nThroughput 200"]
    assert padding[-1] == "step 3\nPadding 10%"


def test_restarts_are_listed_with_the_share_of_the_time_that_trained(tmp_path):
    lost, killed = Failure(1030.0, "lost <gpu-2>"), Failure(1040.0, "process 1 died")
    add_start(tmp_path, Start(1000.0, 1, 1020.0, 16, ()))
    add_start(tmp_path, Start(1045.0, 3, 1060.0, 8, (lost, killed)))
    add_start(tmp_path, Start(1070.0, 4, 1075.0, 8, (lost, killed)))  # its launcher's failures are known
    seconds_and_ends = (18, 1020), (5, 1025), (12, 1060), (5, 1075), (5, 1080)
    write(tmp_path, [step(n, seconds=s, time=end) for n, (s, end) in enumerate(seconds_and_ends, start=1)])
    text = report(tmp_path).text
    assert "Time in training 31.2%" in text  # 5 steps of 5 s, in 80 s
    assert (
        "lost <gpu-2> 1970-01-01 00:17:10 failed again before a step process 1 died 1970-01-01 00:17:20 2 8 20 s "
        "started again 1970-01-01 00:17:50 3 8 5 s"
    ) in text
    (tmp_path / "starts.json").write_text('{"format": 1, "starts": 3}')
    assert "Restarts" not in report(tmp_path).text


def test_time_follows_buckets_that_change_on_a_resume(tmp_path):
    before = timed(2, (16, "dp 2", 1, 0.5), (64, "tp 2", 3, 0.25))
    after = timed(4, (32, "dp 2", 2, 0.25), (64, "pp 2", 1, 0.5))
    write(tmp_path, [step(1), before, step(3, buckets=[{"max_len": 128, "documents": 8}]), after])
    page = report(tmp_path)
    assert "Switching 20.0% of the time" in page.text
    assert (
        "Bucket ≤ 16 dp 2 25.0% 500 ms 10.0% Bucket ≤ 32 dp 2 10.0% 1 s 20.0% "
        "Bucket ≤ 64 tp 2; then pp 2 25.0% 2 s 40.0% Bucket ≤ 128 40.0% not timed Switch to ≤ 16 250 ms 5.0%"
    ) in page.text
    assert [*page.readings[1].values()][1] == "step 4\nBucket ≤ 32 2 s\nBucket ≤ 64 1 s\nSwitches 1 s\nUpdate 500 ms"


def test_a_timed_step_is_drawn_as_devices_against_time(tmp_path):
    wide = row(2, 1, 0.03)
    lanes = [[wide, row(1, 5, 0.01)], [wide], [row(1, 2, 0.01), row(1, 3, 0.03)], []]
    write(tmp_path, [step(1), with_timelines(timed(2, (64, "cp 4", 4, 0.25)), [1, 0.5, 0.5, 0], lanes)])
    page = report(tmp_path)
    assert "Step 2, timed: 5 s, 40.0% idle" in page.text and idle_area(page) == pytest.approx(40)
    assert [(*place, " / ".join(reading.split("\n")[-3:-1])) for *place, reading in boxes(page)] == [
        (5, 80, 0, 100, "≤ 64: cp 4"),
        (0, 5, 0, 100, "Switch to ≤ 64"),
        (5, 40, 0, 50, "Devices 0 to 1 / 1 row at cp 2, 1 document"),  # device 1 was seen to end it
        (5, 10, 50, 25, "Device 2 / 1 row at cp 1, 2 documents"),
        (45, 40, 0, 25, "Device 0 / 1 row at cp 1, 5 documents"),
        (15, 30, 50, 25, "Device 2 / 1 row at cp 1, 3 documents"),
        (85, 5, 0, 100, "Reduction"),
        (90, 10, 0, 100, "Update"),
    ]


def test_a_groups_row_ends_at_one_time_on_all_its_devices():
    wide = Run(degree=2, group=0, rows=1, documents=1, predicted=1)
    stripes = [[wide, Run(1, 0, 1, 1, 1)], [wide, Run(1, 1, 1, 1, 1), Run(1, 1, 1, 1, 2)]]
    assert divide(stripes, [10, 4]) == [[0, 1, 10], [0, 1, 2, 4]]


@pytest.mark.parametrize("devices", [1, 100, 1024])
def test_any_count_of_devices_makes_a_small_record_that_keeps_the_idle_time_and_the_straggler(tmp_path, devices):
    ends = np.random.default_rng(0).uniform(0.1, 0.7, devices)
    ends[devices // 3] = 1
    lanes = [[row(1, 2, 0.1)] * 300] * devices
    record = with_timelines(timed(2, (16, "dp", 1, 0.125), (64, "dp", 3, 0.125)), ends, lanes)
    assert len(json.dumps(record)) < 12_000
    write(tmp_path, [record])
    page = report(tmp_path)
    assert idle_area(page) == pytest.approx(80 * (1 - ends.mean()), abs=0.2)
    widest = max((box for box in boxes(page) if "300 rows at cp 1, 600 documents" in box[-1]), key=lambda box: box[1])
    assert widest[:2] == (2.5, 60) and widest[2] <= 100 * (devices // 3) / devices < widest[2] + widest[3]


def test_the_median_and_the_slowest_step_are_drawn_and_a_damaged_one_is_not(tmp_path, capsys):
    def one(number, **changes):
        return with_timelines(timed(number, (16, "dp 1", 1, 1)), [1], [[row(1, 1, 1)]]) | changes

    steps = [timed(1, (16, "dp 1", 1, 1)), one(2, seconds=9, compiles=1), one(3, seconds=5), one(4, seconds=4), one(40)]
    write(tmp_path, steps)
    assert re.findall(r"Step (\d+), the (\w+)", report(tmp_path).text) == [("4", "median"), ("3", "slowest")]
    steps[3]["buckets"][0]["timeline"]["ends"] = []
    write(tmp_path, steps)
    assert "median of" not in report(tmp_path).text and "step 4" in capsys.readouterr().err
    write(tmp_path, steps[:1])
    assert "Devices against time" not in report(tmp_path).text


@pytest.mark.parametrize("block", [1, history.BLOCK_BYTES])
@pytest.mark.parametrize(("tail", "last"), [(b"", 1), (b'{"step": 2, "lo', 1), (b"\0\0", 1), (b'{"step": 2}', 2)])
def test_a_half_written_line_is_left_for_later(tmp_path, monkeypatch, block, tail, last):
    monkeypatch.setattr(history, "BLOCK_BYTES", block)
    write(tmp_path, [step(1)], tail)
    assert f"At step {last} Loss 6.000" in report(tmp_path).text


def test_a_step_that_ran_again_counts_once(tmp_path):
    write(tmp_path, [step(1), step(2, loss=9), step(2)])
    assert "Loss 3.000 from 6.000 Tokens 200" in report(tmp_path).text


def test_losses_that_are_not_finite_are_counted_and_marked(tmp_path):
    empty = step(3, loss=None, targets=0, skipped=True)
    write(tmp_path, [step(1), step(2, loss=None), empty, step(4, loss=3e38), step(5, loss=float("inf"))])
    page = report(tmp_path)
    assert "not finite in 2 steps, the first at 2 and the last at 5. No update was made in step 3." in page.text
    assert [a["d"] for _, a in page.tags if a.get("class") == "dots fault"] == ["M30,0h0M90,0h0"]
    write(tmp_path, [step(1, loss=None, eval_loss=None, eval_targets=5)])
    assert "Held-out loss not finite" in report(tmp_path).text


def test_a_run_of_the_first_format(tmp_path):
    page = report(shutil.copytree(tiny.FORMAT1 / "run", tmp_path / "run"))
    assert "At step 2 of 4 llama 728 weights fp32 on CPUs Loss 3.476 from 3.481 Tokens 96" in page.text
    assert "No step was timed" in page.text and "Bucket ≤ 16 100.0%" in page.text


def test_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    text = "<img src=x>'\"&amp;{{ 1 }} é"
    folder = shutil.copytree(tiny.FORMAT1 / "run", tmp_path / text)
    path = folder / "checkpoints/step-00000002/checkpoint.json"
    record = json.loads(path.read_text())
    record["config"]["model"]["from_pretrained"] = text
    record["config"]["data"]["files"] = ["</pre><script>alert(1)</script>"]
    path.write_text(json.dumps(record))
    write(folder, [with_timelines(timed(2, (16, text, 1, 1)), [1], [[row(1, 1, 1)]])])
    page = report(folder)
    assert page.text.count(text) == 5 and "</pre><script>alert(1)</script>" in page.text
    assert [tag for tag, _ in page.tags if tag in ("img", "script")] == ["script"]
    assert {a[key] for _, a in page.tags for key in ("src", "href") if key in a} == {"data:,"}
    assert "://" not in page.source and "url(" not in page.source


def test_a_million_steps_make_few_points_and_keep_a_spike():
    steps, values = np.arange(1.0, 10**6 + 1), np.ones(10**6)
    values[654_321] = 2
    chart = lines(step_axis(steps), [Series("Loss", "main", steps, values)], short)
    band, line = (np.array(re.findall(r",([\d.]+)", shape.path), float) for shape in chart.shapes)
    assert len(line) <= POINTS and line.min() > 49.9 and (band == 0).sum() == 1


@given(st.lists(st.floats(width=32, allow_infinity=False), min_size=1), st.integers(1, 10**7), st.booleans())
def test_every_value_lies_inside_its_chart(values, first, from_zero):
    steps = np.arange(len(values), dtype=float) + first
    chart = lines(step_axis(steps), [Series("Loss", "main", steps, np.array(values))], short, from_zero)
    places = [float(x) for shape in chart.shapes for x in re.findall(r"[^M, hz]+", shape.path)]
    assert all(0 <= at <= 100 for at in [*places, *dict(chart.x_ticks), *dict(chart.y_ticks)])
    for ticks in chart.x_ticks, chart.y_ticks:
        assert 0 < len(ticks) == len({label for _, label in ticks}) <= 8


@pytest.mark.parametrize("line", [b"{oops", b"null", b"[1]", b'{"loss": 1}', b'{"step": 3, "loss": "low"}', b"\xff"])
def test_a_damaged_line_is_named(tmp_path, capsys, line):
    write(tmp_path, [step(1), step(2)], line + b'\n{"step": 4}\n')
    assert main(["report", str(tmp_path)]) == 2
    assert "metrics.jsonl, line 3: not a step's metrics" in capsys.readouterr().err


def test_refusals_lose_nothing(tmp_path, capsys):
    def refusal(*arguments):
        assert main(["report", str(tmp_path), *map(str, arguments)]) == 2
        return capsys.readouterr().err

    assert "metrics.jsonl: No such file or directory" in refusal()
    write(tmp_path, [], b'{"step"')
    assert "holds no step yet" in refusal()
    write(tmp_path, [step(1)])
    assert "should end in .html" in refusal("--out", tmp_path / "metrics.jsonl")
    assert "cannot write" in refusal("--out", tmp_path / "absent/page.html")
    assert tiny.metrics(tmp_path) == [step(1)]
