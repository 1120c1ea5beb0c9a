"""A stored run's tensors in the compressed-tensors format, with the layers' matrices as int8 or int4."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hotspa_jax.checkpoint.checkpoints import Checkpoint
from hotspa_jax.checkpoint.resume import data_rules
from hotspa_jax.checkpoint.stored import StoredRun
from hotspa_jax.config.compress import CompressConfig
from hotspa_jax.config.objective import NextTokenConfig
from hotspa_jax.console import RunConsole
from hotspa_jax.data.corpus import cache_dir_of, corpus_for
from hotspa_jax.data.tokenizer import run_tokenizer
from hotspa_jax.errors import InputError
from hotspa_jax.meshes.layouts import FP32
from hotspa_jax.model.compression import Rounded, fitted, group_size, round_to_nearest
from hotspa_jax.model.decoder import HEAD, inputs_of_matrices, weight_specs
from hotspa_jax.model.gptq import Calibration
from hotspa_jax.model.merged import held_as, merged_weight
from hotspa_jax.model.quantized import on_host
from hotspa_jax.model.stored import as_tensors, numbered_paths

CALIBRATION_TOKENS = 2**16
Tensors = Iterator[tuple[str, np.ndarray]]
_round_to_nearest = jax.jit(round_to_nearest, static_argnums=(1, 2))


class Quantizer:
    """A run that was trained in at most `bits` keeps its codes and scales. Any other is rounded now."""

    def __init__(
        self,
        run: StoredRun,
        bits: int,
        group: int | str | None = None,
        calibration_files: Sequence[str] = (),
        calibration_tokens: int | None = None,
        progress: Callable[[int, int], object] = lambda *_: None,
    ) -> None:
        """`progress` is told how many layers are done, and of how many."""
        self._run = run
        self._bits = bits
        self._progress = progress
        self._plain = run.architecture.as_merged
        inputs = inputs_of_matrices(self._plain)
        self._paths = {name: numbered_paths(name, spec) for name, spec in weight_specs(self._plain).items()}
        if any(self._plain.stored_as(self._paths[name].flat[0])[0].transposed for name in inputs):
            problem = "stores its matrices transposed, and compressed-tensors holds only plain Linear ones"
            raise InputError(f"--quantize: {self._plain.model_type} {problem}")

        trained = run.architecture.compress
        self._activation_bits = trained and trained.activation_bits
        self.is_as_trained = bool(trained and trained.bits and trained.bits <= bits)
        if trained and self.is_as_trained:
            if group not in (None, trained.group) or calibration_files or calibration_tokens:
                raise InputError(
                    f"--quantize: the run was trained in {trained.bits} bits with group {trained.group}, and the "
                    "export holds those very values; leave out --group and calibration"
                )
            self._settings = trained
        else:
            self._settings = fitted(CompressConfig.parse({"bits": bits, "group": group}, "--group"), inputs, "--group")
        self._groups = {name: group_size(self._settings, count) for name, count in inputs.items()}
        if calibration_tokens is None and not self.is_as_trained and (bits == 4 or calibration_files):
            calibration_tokens = CALIBRATION_TOKENS
        self._documents = _sample(run, calibration_files, calibration_tokens) if calibration_tokens else []

    @property
    def summary(self) -> str:
        how = f"calibrated on {sum(map(len, self._documents)):,} tokens" if self._documents else "rounded to nearest"
        scales = "row" if self._settings.group == "row" else f"{self._settings.group} weights"
        return f"int{self._bits} {'as trained' if self.is_as_trained else how}, with a scale for each {scales}"

    @property
    def config(self) -> dict[str, Any]:
        """The `quantization_config` of config.json."""
        integers = {"type": "int", "symmetric": True}
        group = self._settings.group
        scales = {"strategy": "channel"} if group == "row" else {"strategy": "group", "group_size": group}
        weights = {"num_bits": self._bits, **integers, **scales, "dynamic": False}
        activations = self._activation_bits and {
            "num_bits": self._activation_bits,
            **integers,
            "strategy": "token",
            "dynamic": True,
        }
        form = "pack-quantized" if self._packs else "int-quantized"
        scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations, "format": form}
        specs = weight_specs(self._plain)
        routers = [name for name in specs if len(specs[name].shape) == 3 and name not in self._groups]
        left_alone = [HEAD, *(path for name in routers for path in self._paths[name].flat)]
        ignored = {"lm_head", *(self._plain.stored_as(path)[0].name.removesuffix(".weight") for path in left_alone)}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": form,
            "config_groups": {"group_0": scheme},
            "ignore": sorted(ignored),
        }

    def tensors(self, checkpoint: Checkpoint, dtype: np.dtype) -> Tensors:
        """Memory holds the tables and one layer. Scales, and all that is not rounded, are in `dtype`."""
        run = self._run
        stacks = [name for name in self._paths if name.startswith("layers.")]
        ends = {name: run.merged_weight(checkpoint, name, FP32) for name in self._paths if name not in stacks}
        calibration = Calibration(self._plain, ends, self._documents) if self._documents else None
        yield from as_tensors(self._plain.stored_as, ((name, ends.pop(name).astype(dtype)) for name in list(ends)))

        model = run.architecture
        if self.is_as_trained:  # rounding the master weights once more gives the same codes
            model = model.model_copy(update={"compress": self._settings.model_copy(update={"bits": None})})
        share = run.pruned_share(checkpoint)
        for number in range(model.num_hidden_layers):
            held = run.layer(checkpoint, number)
            weights = {
                name: merged_weight(model, name, {own: held[own] for own in held_as(model, name)}, share)
                for name in stacks
            }
            for name, weight in weights.items():
                if not np.isfinite(weight).all():
                    raise InputError(f"{name} is not finite in layer {number}: the run has diverged")
            rounded = self._rounded(number, weights, calibration)
            yield from self._named(
                number, {name: x.astype(dtype) for name, x in weights.items() if name not in rounded}
            )
            codes = self._named(number, {name: np.asarray(own.codes, np.int8) for name, own in rounded.items()})
            scales = dict(self._named(number, {name: np.asarray(own.scales, dtype) for name, own in rounded.items()}))
            for name, own in codes:
                yield f"{name}_scale", scales[name]
                if self._packs:
                    yield f"{name}_packed", pack(own, self._bits)
                    yield f"{name}_shape", np.array(own.shape, np.int64)
                else:
                    yield name, own
            self._progress(number + 1, model.num_hidden_layers)

    @property
    def _packs(self) -> bool:
        """vLLM takes bare int8 where the activations are int8 too, and otherwise packed words."""
        return not self._bits == self._activation_bits == 8

    def _rounded(
        self, number: int, weights: Mapping[str, np.ndarray], calibration: Calibration | None
    ) -> dict[str, Rounded]:
        bits = self._settings.bits
        assert bits
        if calibration is None:
            return {name: on_host(_round_to_nearest, weights[name], bits, size) for name, size in self._groups.items()}
        rounded = calibration.round_layer(number, weights, bits, self._groups)
        if not all(np.isfinite(own.codes).all() for own in rounded.values()):
            raise InputError(f"the activations of layer {number} are not finite; --calibration-tokens 0 needs none")
        return rounded

    def _named(self, number: int, layer: Mapping[str, np.ndarray]) -> Tensors:
        paths = (
            (name, index, path) for name in layer for index, path in np.ndenumerate(self._paths[name][number, ...])
        )
        return as_tensors(self._plain.stored_as, ((path, layer[name][index]) for name, index, path in paths))


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    """[outputs, inputs] -> int32 words. Codes are moved up to start at 0, and the first lies in the lowest bits."""
    unsigned = (codes.astype(np.int16) + 2 ** (bits - 1)).astype(np.uint8)
    unsigned = np.pad(unsigned, ((0, 0), (0, -codes.shape[1] % (32 // bits))))
    return np.ascontiguousarray(unsigned[:, 0::2] | unsigned[:, 1::2] << 4 if bits == 4 else unsigned).view("<i4")


def _sample(run: StoredRun, files: Sequence[str], tokens: int) -> list[np.ndarray]:
    """Documents of so many tokens in all, or as many as there are, drawn from the data as training draws them."""
    config = run.config
    hint = "--calibration names other files, and --calibration-tokens 0 rounds without any"
    if not (files or config.data.files):
        raise InputError(f"the run was given its documents by a program, so there are none to calibrate on; {hint}")
    with tempfile.TemporaryDirectory() as scratch:
        own: dict[str, Any] = {"tokenizer": run_tokenizer(run.folder, config).name, "shuffle": True}
        if files or not cache_dir_of(config).exists():
            own |= {"files": tuple(files) or config.data.files, "cache_dir": Path(scratch), "overlong": "truncate"}
        config = config.model_copy(update={"data": config.data.model_copy(update=own)})
        if files:  # they hold documents, whatever the run's objective reads
            config = config.model_copy(update={"objective": NextTokenConfig()})
        rules = data_rules(run.checkpoint.record)
        try:
            corpus = corpus_for(config, run.architecture.vocab_size, RunConsole(quiet=True), rules=rules)
        except InputError as error:
            raise InputError(f"cannot calibrate: {error}; {hint}") from None
        batches = corpus.batches(config.data, seed=config.seed, epochs=1).at(0)
        documents = []
        for ids in itertools.chain.from_iterable(corpus.read(corpus.documents_of(batch.numbers)) for batch in batches):
            documents.append(np.array(ids[:tokens]))
            if not (tokens := tokens - len(documents[-1])):
                break
    return documents
