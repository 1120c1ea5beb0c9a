"""What may change between a checkpoint and the run that resumes from it."""

import logging
import re
from collections.abc import Iterator, Mapping, Set
from typing import Any

from hotspa_jax.checkpoint.checkpoints import Checkpoint, Record
from hotspa_jax.config import Config
from hotspa_jax.data.batches import Batches
from hotspa_jax.data.corpus import Corpus
from hotspa_jax.data.reading import FIRST_RULES, RULES
from hotspa_jax.distributed.peers import differences
from hotspa_jax.errors import InputError
from hotspa_jax.model.of_run import with_new_fields

log = logging.getLogger("hotspa_jax")
# With the corpus's digest, these decide the documents of each step.
STREAM = ("seed", "data.shuffle", "data.batch_documents", "data.batch_tokens")
# The digest changes with these, so they are its likely causes.
CORPUS = ("data.files", "data.text_key", "data.tokenizer", "data.overlong")
# These change the results, but people change them on purpose.
NOTED = (
    "optimizer",
    "precision",
    "reduce_between_hosts",
    "model.from_pretrained",
    "continue_from",
    "objective",
    "compress",
)
# How a refused change can be made in a new run.
STATE = "With continue_from={run}, a new run with weights of the same shapes goes on from this state"
WEIGHTS = "With model.from_pretrained={run}, a new run starts from these weights"
_FLOAT = re.compile(r"b?float\d+")


def check_settings(stored: Checkpoint, config: Mapping[str, Any], architecture: Mapping[str, Any]) -> None:
    for change in _changes({"model": with_new_fields(stored.record.architecture)}, {"model": architecture}, "model"):
        keeps_state = not change.startswith(("model.lora", "model.quantize", "model.freeze", "model.vocab_size"))
        raise _refusal(stored, "is of another model", change, STATE if keeps_state else WEIGHTS)
    for change in _changes(stored.record.config, config, "optimizer.name"):
        raise _refusal(stored, "is of another optimizer", change, WEIGHTS)
    before = {"objective": {"name": "next_token"}, **stored.record.config}  # older versions had no other
    for change in _changes(before, config, "objective.name"):
        raise _refusal(stored, "was trained for another objective", change)
    if before["objective"].get("beta") == 0:
        for change in _changes(before, config, "objective.beta"):
            raise _refusal(stored, "is of a run without a KL term, which keeps no reference", change)
    for change in _changes(stored.record.config, config, *STREAM):
        raise _refusal(stored, "was trained on other batches of data", change)


def data_rules(stored: Record | None) -> int:
    """A run keeps the rules for reading data that it began with."""
    return (stored.data_rules or FIRST_RULES) if stored else RULES


def check_corpus(stored: Checkpoint, config: Mapping[str, Any], corpus: Corpus) -> None:
    digest = corpus.digest
    if stored.record.digest in (digest, ""):  # there is none while the caller passes each step's documents
        return
    causes = [f"the documents of data.files had the digest {stored.record.digest:.12} and now have {digest:.12}"]
    causes += list(_changes(stored.record.config, config, *CORPUS))[:1]
    before = _max_len(stored.record.config)
    now = _max_len(config)
    if before != now:
        origin = "data.max_len" if config["data"]["max_len"] else "max_len, which follows the longest bucket,"
        bucket = "" if before <= _longest_bucket(config) else " with a bucket that long"
        causes.append(f"{origin} was {before} and is now {now} (data.max_len={before}{bucket} keeps the old data)")
    if len(causes) == 1 and stored.record.data_rules is None and corpus.differs_from_first_release:
        log.warning(
            "the tokens of the data have changed since step %d: an earlier version tokenized some records otherwise "
            "than Transformers does. The run resumes at the same place, on the corrected tokens. "
            "If you edited the data too, that cannot be told apart",
            stored.record.step,
        )
        return
    raise _refusal(stored, "was trained on other data", ", and ".join(causes))


def check_arrays(stored: Checkpoint, arrays: Mapping[str, str], frozen: Set[str]) -> None:
    if stored.frozen and (changed := sorted(frozen ^ stored.frozen.keys())):
        change = f"{changed[0]} is {'now' if changed[0] in frozen else 'no longer'} frozen"
        raise _refusal(stored, "has other frozen weights", change, WEIGHTS)
    if array := changed_array(stored, arrays):
        raise _refusal(stored, f"is of another {'model' if ' weights.' in array else 'optimizer'}", array, WEIGHTS)


def changed_array(stored: Checkpoint, arrays: Mapping[str, str]) -> str | None:
    """Frozen weights are held in the working precision, and are cast to it as they are read, so that is no change."""
    for name, old, new in differences(stored.record.arrays, arrays):
        if not name.startswith("weights.") or _FLOAT.sub("", old) != _FLOAT.sub("", new):
            return f"the array {name} was {old} and is now {new}"
    return None


def note_changes(stored: Checkpoint, config: Mapping[str, Any]) -> None:
    before = {"reduce_between_hosts": "fp32", "compress": None, **stored.record.config}  # older versions had neither
    for change in _changes(before, config, *NOTED):
        log.warning("resuming with the weights of step %d, though %s", stored.record.step, change)


def count_steps(config: Config, batches: Batches, stored: Record | None) -> int:
    """Count the steps of the whole run, which under `epochs` depends on the data and on what has been trained."""
    if config.steps or not stored:
        return config.steps or batches.count()
    if config.epochs == stored.config["epochs"]:
        return stored.steps
    # The old run may have ended on a short batch, which a count from the start would not have.
    return stored.step + sum(1 for _ in batches.stream(stored.position, lambda batch: batch.end))


def _max_len(config: Mapping[str, Any]) -> int:
    """`Config.max_len`, of settings that an older version may have stored."""
    return config["data"]["max_len"] or _longest_bucket(config)


def _longest_bucket(config: Mapping[str, Any]) -> int:
    return max(bucket["max_len"] for bucket in config["buckets"])


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], *sections: str) -> Iterator[str]:
    """Describe each setting under `sections` that differs between two configs."""
    for key, before, now in differences(old, _known(new, old)):
        if any(f"{key}.".startswith(f"{section}.") for section in sections):
            yield f"{key} was {before} and is now {now}"


def _known(new: Any, old: Any) -> Any:
    """`new` without the keys that were added to the program after `old` was stored."""
    if isinstance(new, Mapping) and isinstance(old, Mapping):
        known = {key: _known(value, old[key]) for key, value in new.items() if key in old}
        return known | {key: new[key] for key in known.keys() & {"lr_scales"}}  # whose keys are the user's
    return new


def _refusal(stored: Checkpoint, problem: str, change: str, next_stage: str = STATE) -> InputError:
    advice = next_stage.format(run=stored.path.parent.parent)
    return InputError(
        f"the checkpoint {stored.path} {problem}: {change}; change it back, or choose another output_dir. {advice}"
    )
