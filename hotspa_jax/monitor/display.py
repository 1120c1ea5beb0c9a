"""What a run shows: a table of its buckets and switches at the start, then a progress line."""

import collections
import contextlib
import datetime
import itertools
import math
from collections.abc import Callable, Iterator

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from hotspa_jax.meshes.route import Route
from hotspa_jax.model.quantized import weights_in
from hotspa_jax.monitor.metrics import Metrics
from hotspa_jax.step.hardware import Hardware

RECENT_STEPS = 20
FIGURES = {
    "reward": "reward {:.4f}",
    "loss": "loss {:.4f}",
    "perplexity": "perplexity {:.5g}",
    "rewards/margins": "margin {:.3f}",
    "rewards/accuracies": "accuracy {:.1%}",
    "completions/mean_length": "length {:.1f}",
}


def weight_count(route: Route) -> str:
    total = sum(weights_in(name, weight.shape, weight.dtype) for name, weight in route.weights.items())
    trained = sum(math.prod(weight.shape) for weight in route.trained.values())
    return f"{total:,} weights, {trained:,} trained" if trained < total else f"{total:,} weights"


def device_count(hardware: Hardware) -> str:
    hosts = len(hardware.network.nodes)
    kinds = collections.Counter(device.device_kind for device in hardware.devices)
    devices = " and ".join(f"{count} x {kind}" for kind, count in kinds.items())
    return f"{devices} on {hosts} host{'s' if hosts > 1 else ''}"


def route_table(route: Route) -> Table:
    """The buckets in the order that they run, each with the bytes of the switch into it."""
    buckets = list(route.placements)
    several_hosts = any(route.hosts)
    shortest = [1 + max((b.max_len for b in buckets if b.max_len < bucket.max_len), default=0) for bucket in buckets]
    plans = route.plans()
    columns = {
        "order": [*map(str, range(1, len(buckets) + 1)), "update"],
        "lengths": [f"{low:,}-{bucket.max_len:,}" for low, bucket in zip(shortest, buckets, strict=True)],
        "row": [f"{bucket.row_tokens:,}" for bucket in buckets],
        "strategy": [str(bucket.strategy) for bucket in buckets],
        "remat": [bucket.strategy.remat for bucket in buckets],
        "switch in": [decimal(plan.bytes_received) for plan in plans],
    }
    if several_hosts:
        columns["between hosts"] = [decimal(plan.bytes_between_hosts) for plan in plans]
    table = Table(*(Column(header, justify="right") for header in columns), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in itertools.zip_longest(*columns.values(), fillvalue=""):
        table.add_row(*row)
    return table


def describe(score: Metrics) -> str:
    """An evaluation's result."""
    if "perplexity" in score:
        text = "loss {loss:.4f}, perplexity {perplexity:,.2f}, on {targets:,} targets in {documents:,} documents"
        return text.format(**score)
    counts = [f"on {score[noun]:,} {noun}" for noun in ("pairs", "prompts") if noun in score]
    return ", ".join([*_figures(score), *counts])


def _figures(metrics: Metrics) -> list[str]:
    """Beside a reward, the loss says little."""
    keys = [key for key in FIGURES if key != "loss" or "reward" not in metrics]
    return [FIGURES[key].format(metrics[key]) for key in keys if metrics.get(key) is not None]


@contextlib.contextmanager
def progress(console: Console, steps: int) -> Iterator[Callable[[Metrics], None]]:
    """Yields a function that shows a step: on one line in a terminal, and on a line each in a log file."""
    recent: collections.deque[Metrics] = collections.deque(maxlen=RECENT_STEPS)
    shown = itertools.count()

    def place(metrics: Metrics) -> str:
        return f"step {metrics['step']:>{len(str(steps))}}/{steps}"

    def line(metrics: Metrics) -> Text:
        text = f"{place(metrics)}  {'  '.join(_figures(metrics))}"
        if next(shown) == 0:  # it compiles, or loads the programs, so its speed says nothing
            return Text(f"{text}  {metrics['seconds']:.1f} s with start-up")
        recent.append(metrics)
        seconds = sum(m["seconds"] for m in recent)
        left = datetime.timedelta(seconds=round(seconds / len(recent) * (steps - metrics["step"])))
        mfu = f"  {metrics['mfu']:.1%} MFU" if metrics["mfu"] else ""
        return Text(f"{text}  {sum(m['tokens'] for m in recent) / seconds:,.0f} tokens/s{mfu}  {left} left")

    def show(metrics: Metrics) -> None:
        if console.is_terminal:
            live.update(line(metrics), refresh=True)
        else:
            console.print(line(metrics))
        if "eval_loss" in metrics:  # this line stays, above the one that changes
            held_out = {key.removeprefix("eval_"): value for key, value in metrics.items() if key.startswith("eval_")}
            console.print(f"{place(metrics)}  held-out {'  '.join(_figures(held_out))}")

    live = Live(Text("compiling"), console=console, auto_refresh=False)
    with live if console.is_terminal else contextlib.nullcontext():
        yield show
