"""What the report says: its summary, its charts and its table."""

import io
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import jinja2
import numpy as np
from rich.filesize import decimal
from ruamel.yaml import YAML

from hotspa_jax.checkpoint.starts import Start, read_starts
from hotspa_jax.monitor.samples import Sample, as_text, read_samples, sampled_steps
from hotspa_jax.storage import Location
from hotspa_jax.tools.report.charts import Axis, Chart, Series, Show, duration, lines, percent, short, stacks, step_axis
from hotspa_jax.tools.report.history import Columns, History, Setup, read_history, read_setup, read_steps
from hotspa_jax.tools.report.parts import Part, bucket_colors, find_parts, timed_steps
from hotspa_jax.tools.report.restarts import find_restarts, training_time
from hotspa_jax.tools.report.timeline import Timeline, draw_timeline

log = logging.getLogger("hotspa_jax")


def render(folder: Location) -> str:
    history = read_history(folder)
    setup = read_setup(folder)
    steps = _derive(history.steps)
    parts = find_parts(history)
    starts = read_starts(folder)
    x = step_axis(steps["step"])
    timed = steps["step"][timed_steps(history)]
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("hotspa_jax.tools.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(duration=duration, percent=percent, as_text=as_text)
    return pages.get_template("page.html").render(
        name=folder.resolve().name,
        facts=list(_facts(steps, setup)),
        figures=list(_figures(steps, parts, starts)),
        restarts=find_restarts(starts),
        warnings=list(_warnings(steps)),
        reward=_chart(x, steps, "reward", "Reward", short, from_zero=False),
        samples=list(_samples(folder, steps)),
        loss=_loss_chart(x, steps),
        parts=parts,
        timed=len(timed),
        timed_seconds=sum(part.seconds.sum() for part in parts),
        times=_time_chart(x, timed, parts) if len(timed) else None,
        timelines=list(_timelines(folder, history)),
        charts=list(_small_charts(x, steps)),
        setup=setup,
        config=_yaml(setup.config) if setup else None,
    )


def _derive(steps: Columns) -> Columns:
    warm = ~(steps["compiles"] > 0) & (steps["seconds"] > 0)
    tokens = np.where(np.isnan(steps["tokens"]), steps["targets"], steps["tokens"])
    empty = steps["targets"] == 0  # such a step has no loss, and that is no fault
    return steps | {
        "tokens": tokens,
        "throughput": tokens / np.where(warm, steps["seconds"], np.nan),
        "loss": np.where(empty, np.nan, steps["loss"]),
        "fault": np.isnan(steps["loss"]) & ~empty,
        # Under GRPO the held-out loss is only the reward's negative.
        "evaluated": ~(np.isnan(steps["eval_loss"]) & np.isnan(steps["eval_targets"])) & np.isnan(steps["eval_reward"]),
    }


def _facts(steps: Columns, setup: Setup | None) -> Iterator[str]:
    last = steps["step"][-1]
    if not setup or last > setup.steps:
        yield f"At step {last:,.0f}"
    else:
        yield f"Finished at step {last:,.0f}" if last == setup.steps else f"At step {last:,.0f} of {setup.steps:,}"
    if setup:
        model = setup.config["model"]
        yield model.get("from_pretrained") or model.get("preset") or setup.architecture["model_type"]
        yield f"{short(setup.weights)} weights"
        yield setup.config["precision"] + (" on CPUs" if setup.config["cpu_devices"] else "")


def _figures(steps: Columns, parts: list[Part], starts: list[Start]) -> Iterator[tuple[str, str, str]]:
    """Yield each headline figure's label, value and note. One that the metrics cannot give is left out."""
    known = {name: values[~np.isnan(values)] for name, values in steps.items()}
    for field, label, show in (
        ("reward", "Reward", short),
        ("eval_reward", "Held-out reward", short),
        ("eval_rewards/accuracies", "Held-out accuracy", percent),
    ):
        if len(values := known[field]):
            yield label, show(values[-1]), f"from {show(values[0])}" if len(values) > 1 else ""
    loss = known["loss"]
    if len(loss) and not len(known["reward"]):
        note = "the last finite one" if steps["fault"][-1] else f"from {_loss(loss[0])}"
        yield "Loss", _loss(loss[-1]), note if len(steps["step"]) > 1 else "at the first step"
    held_out = steps["eval_loss"][steps["evaluated"]]
    if len(held_out):
        perplexity = f"perplexity {short(np.exp(held_out[-1]))}" if held_out[-1] < 100 else ""
        perplexity = "" if len(known["rewards/margins"]) else perplexity
        yield "Held-out loss", _loss(held_out[-1]), perplexity
    if len(known["tokens"]):
        yield "Tokens", short(known["tokens"].sum()), f"in {duration(known['seconds'].sum())} of steps"
    if len(known["throughput"]):
        mfu = f", {percent(np.median(known['mfu']))} MFU" if len(known["mfu"]) else ""
        yield "Tokens a second", short(np.median(known["throughput"])), f"median{mfu}"
    if len(known["padding"]):
        yield "Padding", percent(known["padding"].mean()), "mean over steps"
    if total := sum(part.seconds.sum() for part in parts):
        moved = f", {decimal(round(known['state_bytes'].mean()))} a step" if len(known["state_bytes"]) else ""
        yield "Switching", percent(_switching(parts).sum() / total), f"of the time{moved}"
    if len(known["peak_memory_bytes"]):
        yield "Peak memory", decimal(round(known["peak_memory_bytes"].max())), "on one device"
    if times := training_time(starts, steps):
        trained, wall = times
        yield "Time in training", percent(trained / wall), f"of {duration(wall)} since the first start"


def _warnings(steps: Columns) -> Iterator[str]:
    for which, text in (steps["fault"], "The loss was not finite"), (steps["skipped"] == 1, "No update was made"):
        at = steps["step"][which]
        if len(at):
            where = f"{len(at):,} steps, the first at {at[0]:,.0f} and the last at" if len(at) > 1 else "step"
            yield f"{text} in {where} {at[-1]:,.0f}."


def _loss_chart(x: Axis, steps: Columns) -> Chart:
    step = steps["step"]
    evaluated = steps["evaluated"]
    fault = steps["fault"]
    series = [
        Series("Training", "main", step, steps["loss"]),
        Series("Held out", "second", step[evaluated], steps["eval_loss"][evaluated], dots=True),
    ]
    return lines(x, series, short, from_zero=False, faults=Series("Not finite", "fault", step[fault], step[fault]))


def _time_chart(x: Axis, timed: np.ndarray, parts: list[Part]) -> Chart:
    *buckets, update = (Series(part.label, part.color, timed, part.seconds) for part in parts if part.kind != "switch")
    return stacks(x, [*buckets, Series("Switches", "switch", timed, _switching(parts)), update], duration)


def _timelines(folder: Location, history: History) -> Iterator[tuple[str, Timeline]]:
    """Draw the median and the slowest of the steps that timed each device, without those that compiled if possible."""
    steps = history.steps
    drawable = np.zeros(len(steps["step"]), bool)
    drawable[history.buckets["step_index"][~np.isnan(history.buckets["idle"])]] = True
    warm = drawable & ~(steps["compiles"] > 0)
    among = warm if warm.any() else drawable
    ranked = steps["step"][among][np.argsort(steps["seconds"][among], kind="stable")].astype(int).tolist()
    if not ranked:
        return
    titles = {ranked[(len(ranked) - 1) // 2]: f"the median of {len(ranked):,} timed" if len(ranked) > 2 else "timed"}
    titles.setdefault(ranked[-1], "the slowest timed")
    records = read_steps(folder, list(titles))
    for number, title in titles.items():
        try:
            yield title, draw_timeline(records[number], bucket_colors(history))
        except (LookupError, TypeError, ValueError, ZeroDivisionError):
            log.warning("the timeline of step %d in %s cannot be read, and is not drawn", number, folder)


def _small_charts(x: Axis, steps: Columns) -> Iterator[tuple[str, str, Chart]]:
    charts: list[tuple[str, str, str, Show]] = [
        ("rewards/accuracies", "Accuracy", "Pairs whose chosen answer has gained more than the rejected.", percent),
        ("rewards/margins", "Margin", "The chosen answer's implicit reward, less the rejected one's.", short),
        ("completions/mean_length", "Completions' length", "Mean tokens.", short),
        ("completions/clipped_ratio", "Cut off", "Completions that reached max_tokens.", percent),
        ("kl", "KL divergence", "From the weights that the run started from, for each token.", short),
        ("judge/unreadable", "Unreadable verdicts", "Their completions are left out.", short),
        ("throughput", "Throughput", "Tokens a second, without the steps that compiled.", short),
        ("padding", "Padding", "Computed token slots that held no token.", lambda share: f"{100 * share:.3g}%"),
        ("grad_norm", "Gradient norm", "Before clipping.", short),
        ("aux_loss", "Auxiliary loss", "In a mixture of experts, the balance loss.", short),
        ("expert_load", "Experts' load", "The busiest expert's tokens over the mean.", short),
        ("lr", "Learning rate", "Of each step's update.", short),
        ("loss_scale", "Loss scale", "It falls when a gradient overflows fp16.", short),
    ]
    for field, title, note, show in charts:
        from_zero = field not in ("grad_norm", "loss_scale", "rewards/margins")
        if chart := _chart(x, steps, field, title, show, from_zero):
            yield title, note, chart


def _chart(x: Axis, steps: Columns, field: str, title: str, show: Show, from_zero: bool) -> Chart | None:
    """A field, beside its held-out values if it has any."""
    held_out = f"eval_{field}"
    main_label = "Training" if held_out in steps else title
    series = []
    for name, label, color in (field, main_label, "main"), (held_out, "Held out", "second"):
        if name in steps and (known := ~np.isnan(steps[name])).any():
            series.append(Series(label, color, steps["step"][known], steps[name][known], dots=name != field))
    return lines(x, series, show, from_zero=from_zero) if series else None


def _samples(folder: Location, steps: Columns) -> Iterator[tuple[int, list[list[Sample]]]]:
    """The newest and the first step's completions, by prompt. A killed job may have left those of later steps."""
    logged = [step for step in sampled_steps(folder) if step <= steps["step"][-1]]
    for step in dict.fromkeys(logged[-1:] + logged[:1]):
        groups = itertools.groupby(read_samples(folder, step), key=lambda sample: sample.prompt)
        yield step, [list(group) for _, group in groups]


def _switching(parts: list[Part]) -> np.ndarray:
    return np.sum([part.seconds for part in parts if part.kind == "switch"], axis=0)


def _loss(value: float) -> str:
    return "not finite" if np.isnan(value) else f"{value:#.4g}".rstrip(".")


def _yaml(config: dict[str, Any]) -> str:
    def without_nulls(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: without_nulls(value) for key, value in node.items() if value is not None}
        return [without_nulls(item) for item in node] if isinstance(node, list) else node

    writer = YAML(typ="safe", pure=True)
    text = io.StringIO()
    writer.representer.sort_base_mapping_type_on_output = False
    writer.width = 110
    writer.dump(without_nulls(config), text)
    return text.getvalue()
