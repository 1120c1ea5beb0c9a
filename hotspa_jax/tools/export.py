"""Writes a stored run as a folder that Transformers loads."""

import contextlib
import json
import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from hotspa_jax import storage
from hotspa_jax.checkpoint.checkpoints import Checkpoint
from hotspa_jax.checkpoint.origin import pretrained_model
from hotspa_jax.checkpoint.stored import StoredRun
from hotspa_jax.data.chats import ChatTemplate
from hotspa_jax.data.tokenizer import KEPT, Tokenizer, TokenizerFiles, run_tokenizer, tokenizer_name
from hotspa_jax.distributed.peers import differences
from hotspa_jax.errors import InputError, RunError
from hotspa_jax.hub import ADAPTER_CONFIG, base_model
from hotspa_jax.model import peft
from hotspa_jax.model.decoder import Architecture, weight_specs
from hotspa_jax.model.generation_config import generation_settings
from hotspa_jax.model.settings import resolve_architecture
from hotspa_jax.model.stored import as_tensors, numbered_paths
from hotspa_jax.tools.quantize import Quantizer

log = logging.getLogger("hotspa_jax")
SHARD_BYTES = 4 * 10**9
OF_TABLES = ("vocab_size", "tie_word_embeddings")  # the settings that an adapter's own tables bring with them
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# What Transformers writes to generation_config.json for a model whose makers chose nothing.
ALWAYS_WRITTEN = {*TOKEN_IDS, "use_cache", "output_attentions", "output_hidden_states", "transformers_version"}


def export(
    run: StoredRun,
    tokenizer: TokenizerFiles | None,
    out: storage.Location,
    dtype: np.dtype,
    quantizer: Quantizer | None = None,
) -> None:
    """Write the run to `out`, which must be new or empty. If this raises, `out` is as it was."""
    config = run.architecture.transformers_config() | {"dtype": dtype.name, "torch_dtype": dtype.name}
    with _staged(out) as folder:
        generation = _generation_of_model(run)
        if tokenizer:
            _write_tokenizer(tokenizer, folder)
            _add_named_templates(run, tokenizer, folder)
            generation = _generation_with_tokenizer(generation, tokenizer)
        else:
            log.warning("the run has no tokenizer, so the export has none; --tokenizer names one")
        if generation:
            _write_json(folder / "generation_config.json", generation)
            config |= {key: generation.get(key) for key in TOKEN_IDS}
        if (config.get("pad_token_id") or 0) not in range(run.architecture.vocab_size):
            config["pad_token_id"] = None  # Transformers could not build the embedding
        if quantizer:
            config["quantization_config"] = quantizer.config
            run.reading(lambda checkpoint: _write_tensors(quantizer.tensors(checkpoint, dtype), folder))
        else:
            if run.architecture.compress and run.architecture.compress.activation_bits:
                log.warning("the run rounds its activations, which only an export with --quantize can ask for")
            run.reading(lambda checkpoint: _write_weights(run.architecture, run.merged(checkpoint, dtype), folder))
        _write_json(folder / "config.json", config)
    _warn_if_pruning_goes_on(run)


def export_adapter(run: StoredRun, tokenizer: TokenizerFiles | None, out: storage.Location, dtype: np.dtype) -> None:
    """The same for LoRA's adapters alone, with any tables that differ from the base model's, as PEFT loads them."""
    model = run.architecture
    if not model.lora:
        raise InputError(f"--adapter: {run.folder} was trained without model.lora, so it has no adapter")
    base, other_tables = _base_of_adapter(run)
    tables = sorted({*peft.trained_tables(model), *other_tables})
    if base is None:  # an export will be the base, and Gemma's has other names than its multimodal original
        model = model.model_copy(update={"model_type": model.transformers_config()["model_type"]})
    if model.quantize:
        message = "the adapter was trained on %s matrices; on an unquantized base model it gives other logits"
        log.warning(message, model.quantize)

    def read_all(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
        def read(name: str) -> np.ndarray:
            like = run.like([name], jax.local_devices(backend="cpu")[0])
            with np.errstate(over="ignore"):
                return np.asarray(checkpoint.read({"weights": like})["weights"][name]).astype(dtype)

        return dict(peft.adapter_tensors(model, read, tables))

    with _staged(out) as folder:
        if tokenizer:
            _write_tokenizer(tokenizer, folder)
        tensors = run.reading(read_all)
        for name, tensor in tensors.items():
            _require_finite(name, tensor)
        save_file(tensors, folder / peft.WEIGHTS, {"format": "pt"})
        _share(folder / peft.WEIGHTS)
        _write_json(folder / ADAPTER_CONFIG, peft.adapter_config(model, base))


def _warn_if_pruning_goes_on(run: StoredRun) -> None:
    goal = run.architecture.compress and run.architecture.compress.sparsity
    if isinstance(goal, float) and (share := run.pruned_share(run.checkpoint)) < goal:
        message = "step %d is within compress.ramp_steps, so %.4g of each matrix is pruned, not yet %s"
        log.warning(message, run.step, share, goal)


def _write_weights(model: Architecture, weights: Iterable[tuple[str, np.ndarray]], folder: Path) -> None:
    """Memory holds only one file's tensors and one weight of all layers."""
    _write_tensors(as_tensors(model.stored_as, _unstacked(model, weights)), folder)


def _write_tensors(named: Iterable[tuple[str, np.ndarray]], folder: Path) -> None:
    files: list[list[str]] = []
    tensors: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        save_file(tensors, folder / str(len(files)), {"format": "pt"})
        files.append(list(tensors))
        tensors.clear()

    for stored, tensor in named:
        _require_finite(stored, tensor)
        if tensors and sum(x.nbytes for x in tensors.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        tensors[stored] = tensor
        total += tensor.nbytes
    flush()

    names = [f"model-{n + 1:05}-of-{len(files):05}.safetensors" for n in range(len(files))]
    if len(files) == 1:
        names = ["model.safetensors"]
    else:
        where = {stored: name for name, file in zip(names, files, strict=True) for stored in file}
        _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": where})
    for n, name in enumerate(names):
        _share((folder / str(n)).rename(folder / name))


def _share(path: Path) -> None:
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask


def _unstacked(model: Architecture, weights: Iterable[tuple[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
    for name, weight in weights:
        for index, path in np.ndenumerate(numbered_paths(name, weight_specs(model.as_merged)[name])):
            yield path, weight[index]
        del weight  # before the next is read


def _require_finite(name: str, tensor: np.ndarray) -> None:
    if not np.isfinite(tensor).all():
        may_overflow = tensor.dtype == np.float16 and not np.isnan(tensor).any()
        cause = "it is too large for fp16, so try --dtype bf16" if may_overflow else "the run has diverged"
        raise InputError(f"{name} is not finite as {tensor.dtype}: {cause}")


def _base_of_adapter(run: StoredRun) -> tuple[str | None, list[str]]:
    """The name by which PEFT finds the base model, and the tables that the run did not take from that as they were."""
    model = run.architecture.as_merged
    record = run.checkpoint.record
    try:
        if not (source := pretrained_model(record.config, record.origin)):
            began = (
                f"from {record.origin['run']}, so export that as the base" if record.origin else "with random weights"
            )
            raise InputError(f"the run began {began}")
        name = base_model(source)
        base = resolve_architecture({"from_pretrained": name})
        first = peft.Adapter(source) if name != source else None
    except InputError as error:
        log.warning("PEFT may not find the adapter's base model: %s", error)
        return source, []
    if changed := [key for key, _, _ in differences(base.model_dump(), model.model_dump()) if key not in OF_TABLES]:
        log.warning("an adapter cannot carry the run's model.%s, so set that on the base model too", changed[0])
    folder = Path(name).expanduser()
    is_resized = base.vocab_size != model.vocab_size
    tables = [table for table in peft.TABLES.values() if is_resized or (first and first.table(model, table))]
    return str(folder.resolve()) if folder.is_dir() else name, tables


def _generation_of_model(run: StoredRun) -> dict[str, Any]:
    """The generation settings of the model that the run started from."""
    recorded = run.checkpoint.record.generation
    source = run.config.model.get("from_pretrained")
    if recorded is not None or not source:
        return recorded or {}
    try:  # version 0.1.0 recorded none, but its copy of the model's own tokenizer has them
        if tokenizer_name(run.config) == source:
            source = run_tokenizer(run.folder, run.config).name
        return generation_settings(source)
    except InputError as error:
        log.warning("the export lacks the generation settings of model.from_pretrained: %s", error)
        return {}


def _generation_with_tokenizer(of_model: dict[str, Any], files: TokenizerFiles) -> dict[str, Any]:
    """Add the tokens that texts were trained to start and end with, and the tokenizer's settings if there are none."""
    assert files.tokenizer
    end = files.tokenizer.end
    stops = set(ChatTemplate(files).stop_ids if files.chat_template else files.stop_ids)
    generation = dict(of_model)
    if files.name != "bytes":  # whose ids are not the model's
        listed = of_model.get("eos_token_id")
        stops |= {id_ for id_ in (listed if isinstance(listed, list) else [listed]) if type(id_) is int}
        if of_model.keys() <= ALWAYS_WRITTEN:
            generation = generation_settings(files.name) | of_model
    others = sorted(stops - {end})
    return generation | {"bos_token_id": files.tokenizer.start, "eos_token_id": [end, *others] if others else end}


def _write_tokenizer(files: TokenizerFiles, folder: Path) -> None:
    assert files.tokenizer
    files.save(folder)
    _tokenize_as_trained(files.tokenizer, folder, adds_start=not files.chat_template)


def _add_named_templates(run: StoredRun, files: TokenizerFiles, folder: Path) -> None:
    """Version 0.1.0 left them out of its copy of the tokenizer, so take them from the original, if it is the same."""
    if run.checkpoint.record.data_rules is not None or files.name != str(run.folder / KEPT):
        return
    try:
        original = TokenizerFiles(tokenizer_name(run.config))
        contents = original.contents() if original.first_fingerprint == files.first_fingerprint else {}
    except InputError as error:
        log.warning("the export lacks the tokenizer's named chat templates, if it has any: %s", error)
        return
    for name, content in contents.items():
        if name.endswith(".jinja"):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def _tokenize_as_trained(tokenizer: Tokenizer, folder: Path, adds_start: bool) -> None:
    """Edit the exported tokenizer so that Transformers gives the ids that training saw.

    Training follows tokenizer.json, and starts each text with the start token. Left alone, Transformers' class for a
    model may rebuild the tokenizer in its own way, and add no start token. A chat brings its own.
    """
    spec_path = folder / "tokenizer.json"
    settings_path = folder / "tokenizer_config.json"
    settings = storage.read_json(settings_path) if settings_path.exists() else {}
    names = {id_: name for name, id_ in tokenizer.specials.items()}
    start = names.get(tokenizer.start) if tokenizer.start is not None else None
    if adds_start and start:
        settings |= {"add_bos_token": True, "add_eos_token": False}
    if spec_path.exists():
        named = {key: name for key, name in {"bos_token": start, "eos_token": names.get(tokenizer.end)}.items() if name}
        plain = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
        settings = named | settings | plain
        settings.pop("auto_map", None)
    if spec_path.exists() and adds_start and start:
        first = {"SpecialToken": {"id": start, "type_id": 0}}
        a, b = ({"Sequence": {"id": x, "type_id": 0}} for x in "AB")
        specials = {start: {"id": start, "ids": [tokenizer.start], "tokens": [start]}}
        framing = {
            "type": "TemplateProcessing",
            "single": [first, a],
            "pair": [first, a, b],
            "special_tokens": specials,
        }
        _write_json(spec_path, storage.read_json(spec_path) | {"post_processor": framing})
    _write_json(settings_path, settings)


def _staged(out: storage.Location) -> contextlib.AbstractContextManager[Path]:
    return _uploaded(out) if isinstance(out, storage.Address) else _renamed(out)


@contextlib.contextmanager
def _uploaded(out: storage.Address) -> Iterator[Path]:
    """A temporary folder to write in. Its config goes up last, so Transformers finds no model until all is there."""
    try:
        out.check_fences()
        if out.exists():
            raise InputError(f"{out} exists; export writes only a new or an empty folder")
        with storage.filling(out, last="config.json") as folder:
            yield folder
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {out}: {getattr(error, 'strerror', None) or error}") from None


@contextlib.contextmanager
def _renamed(out: Path) -> Iterator[Path]:
    """A hidden folder to write in. A new `out` appears by one rename; an empty one, maybe a mount, gets its files."""
    try:
        existed = out.exists() or out.is_symlink()
        if existed and (not out.is_dir() or any(out.iterdir())):
            found = f"holds {next(out.iterdir()).name}" if out.is_dir() else "is not a folder"
            raise InputError(f"{out} {found}; export writes only a new or an empty folder")
        out.parent.mkdir(parents=True, exist_ok=True)
        hidden = Path(tempfile.mkdtemp(prefix=".hotspa-export-", dir=out if existed else out.parent))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    try:
        folder = hidden / "model"
        folder.mkdir()
        yield folder
        if not existed:
            folder.rename(out)  # fails if anything has been put there meanwhile
        elif others := [path for path in out.iterdir() if path.name != hidden.name]:
            raise InputError(f"{others.pop()} appeared during the export, which writes only an empty folder")
        else:
            for path in sorted(folder.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(out / path.name)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {out}: {getattr(error, 'strerror', None) or error}") from None
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
