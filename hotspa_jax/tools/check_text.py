"""What `hotspa check` shows: its progress, and its report as tables."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Column, Table

from hotspa_jax.console import TextConsole, say
from hotspa_jax.step.compiled import Progress
from hotspa_jax.step.memory import SWITCH_REMEDY

PROGRESS_LINES = 10  # at most, where there is no terminal to redraw


def show(report: dict[str, Any]) -> None:
    console = TextConsole(width=120)

    def gib(count: int) -> str:
        return f"{count / 2**30:.1f}"

    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none"

    def table(*headers: str) -> Table:
        return Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD, pad_edge=False)

    buckets = table("bucket", "strategy", "remat", "peak, GiB", "collectives a row")
    for b in report["buckets"]:
        buckets.add_row(f"{b['max_len']:,}", b["strategy"], b["remat"], gib(b["peak_bytes"]), listed(b["collectives"]))
    buckets.add_row("switches", "", "", gib(report["switch_peak_bytes"]))
    buckets.add_row("update", "", "", gib(report["update_peak_bytes"]))
    stages = table("bucket", "GPUs", "layers", "stage", "remat", "peak, GiB", "of it at home", "pool", "fits")
    for b in report["buckets"]:
        for s in b.get("stages", ()):
            layers = range(s["first_layer"], s["first_layer"] + s["layers"])
            what = _in_runs(s["devices"]), _in_runs(layers), s["strategy"], s["remat"]
            sizes = (gib(s[key]) for key in ("peak_bytes", "resident_bytes", "pool_bytes"))
            stages.add_row(f"{b['max_len']:,}", *what, *sizes, "yes" if s["fits"] else "no")
    overlap = table("bucket", "kind", "overlapped, MiB a row", "exposed", "share overlapped")
    for b in report["buckets"]:
        for role, own in b["overlap"].items():
            hidden = own["overlapped_bytes"]
            exposed = own["exposed_bytes"]
            cells = f"{hidden >> 20:,}", f"{exposed >> 20:,}", f"{hidden / (hidden + exposed):.0%}"
            overlap.add_row(f"{b['max_len']:,}", "home, a step" if role == "home" else role, *cells)
    switches = table("switch", "GiB moved", "collectives")
    for s in report["switches"]:
        switches.add_row(f"{s['from']} to {s['to']}", gib(s["bytes"]), listed(s["collectives"]))

    tables = [shown for shown in (buckets, stages, overlap, switches) if shown.rows]
    console.print(f"{report['gpu']}, {report['attention']} attention", *tables)
    whose = "The fullest GPU's" if stages.rows else "Each"
    console.print(f"{whose} peak includes {gib(report['resident_bytes'])} GiB of weights and optimizer state at home.")
    pool = gib(report["pool_bytes"])
    peak = gib(report["peak_bytes"])
    console.print(
        f"With the holes between buffers, XLA's allocator needs {pool} GiB for the peak of {peak} (simulated)."
    )
    verdict = "fits" if report["fits"] else "does not fit"
    console.print(f"The run {verdict} the {gib(report['offered_bytes'])} GiB that training takes of each GPU.")
    too_large = [bucket for bucket in report["buckets"] if bucket["remedies"]]
    for bucket in too_large:
        console.print(f"For the bucket of {bucket['max_len']:,} tokens, {bucket['remedies']}.")
    if not (report["fits"] or too_large):
        console.print(f"For the switches and the update, {SWITCH_REMEDY}.")


def _in_runs(numbers: Iterable[int]) -> str:
    """As in `0-3, 6`."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
    """Show the compiler's progress on standard error: a bar in a terminal, and a few lines in a log."""
    console = Console(stderr=True)
    if console.is_terminal:
        columns = "compiling", bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeElapsedColumn()
        with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    start = time.monotonic()

    def line(done: int, total: int) -> None:
        if done == 0:
            say(f"compiling {total} buckets and switches")
        elif done * PROGRESS_LINES // total > (done - 1) * PROGRESS_LINES // total:
            say(f"compiled {done} of {total}, {time.monotonic() - start:.0f} s")

    yield line
