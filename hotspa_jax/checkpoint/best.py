"""Which steps have had the lowest held-out loss, for `checkpoint.keep_best`."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

log = logging.getLogger("hotspa_jax")
SIZES = ("eval_targets", "eval_pairs", "eval_prompts")  # each objective logs one


@dataclasses.dataclass(frozen=True)
class Best:
    """Each checkpoint stores it, so that it lasts through a resume."""

    steps: tuple[int, ...] = ()  # the best first
    losses: tuple[float, ...] = ()
    targets: int | None = None  # of the held-out documents, or their pairs or prompts. If that changes, so have they.

    def after(self, metrics: Mapping[str, Any], count: int) -> "Best":
        """The best `count`, with this step if it was evaluated and has earned it. A tie goes to the older."""
        ranked = list(zip(self.losses, self.steps, strict=True))
        targets = self.targets
        loss = metrics.get("eval_loss")
        if count and loss is not None and math.isfinite(loss):
            targets = next((metrics[key] for key in SIZES if key in metrics), None)
            if ranked and targets != self.targets:
                log.warning("the held-out documents have changed, so checkpoint.keep_best ranks anew from this step")
                ranked = []
            ranked.append((loss, metrics["step"]))
        ranked = sorted(ranked)[:count]
        return Best(tuple(step for _, step in ranked), tuple(loss for loss, _ in ranked), targets)
