"""Write a run's newest checkpoint as a folder that Transformers loads: with LoRA merged, quantized, or an adapter."""

import argparse
import os
import signal
import sys

from hotspa_jax import storage
from hotspa_jax.errors import InputError

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
BITS = {"int8": 8, "int4": 4}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run's output_dir; it may still be training")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new or an empty folder")
    parser.add_argument("--dtype", choices=DTYPES, help="default: fp32, or with --quantize the run's precision")
    parser.add_argument("--tokenizer", metavar="NAME", help="a hub name or a folder, in place of the run's")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--adapter", action="store_true", help="write only LoRA's adapters, for PEFT")
    form.add_argument("--quantize", choices=BITS, help="write the layers' matrices in the compressed-tensors format")
    how = parser.add_argument_group("with --quantize")
    how.add_argument("--group", metavar="N|row", help="weights to a scale; default: row for int8, 128 or less for int4")
    how.add_argument("--calibration", metavar="FILE", nargs="+", help="data to calibrate on; default: the run's")
    tokens = "default: 65536 for int4; 0 rounds to the nearest value, as int8 does"
    how.add_argument("--calibration-tokens", metavar="N", type=int, help=tokens)


def run(arguments: argparse.Namespace) -> None:
    _check_options(arguments)
    import jax

    from hotspa_jax.checkpoint.stored import StoredRun
    from hotspa_jax.tools.export import export, export_adapter
    from hotspa_jax.tools.quantize import Quantizer

    if not (arguments.quantize and "cpu" in os.environ.get("JAX_PLATFORMS", "")):  # cuda,cpu calibrates on a GPU
        jax.config.update("jax_platforms", "cpu")  # the GPUs may be training
    stored = StoredRun(arguments.run_dir)
    out = storage.locate(arguments.out_dir)
    tokenizer = stored.tokenizer(arguments.tokenizer)
    precision = arguments.dtype or (stored.config.precision if arguments.quantize else "fp32")
    dtype = jax.numpy.dtype(DTYPES[precision])
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # clear up, as after Ctrl-C
    try:
        quantizer = None
        if arguments.quantize:
            group = int(arguments.group) if (arguments.group or "").isdecimal() else arguments.group
            calibration = arguments.calibration or (), arguments.calibration_tokens
            quantizer = Quantizer(stored, BITS[arguments.quantize], group, *calibration, _show_progress)
        if arguments.adapter:
            export_adapter(stored, tokenizer, out, dtype)
        else:
            export(stored, tokenizer, out, dtype, quantizer)
    finally:
        signal.signal(signal.SIGTERM, before)
    what = f"the adapter of step {stored.step}" if arguments.adapter else f"step {stored.step}"
    form = f"{quantizer.summary}, and the rest in {precision}" if quantizer else precision
    with_tokenizer = f", with the tokenizer {tokenizer.name}" if tokenizer else ""
    print(f"wrote {what} to {out}, in {form}{with_tokenizer}")


def _check_options(arguments: argparse.Namespace) -> None:
    for option in "group", "calibration", "calibration_tokens":
        if getattr(arguments, option) is not None and not arguments.quantize:
            raise InputError(f"--{option.replace('_', '-')}: needs --quantize")
    if (arguments.calibration_tokens or 0) < 0:
        raise InputError(f"--calibration-tokens: should be 0 or more, got {arguments.calibration_tokens}")
    if arguments.calibration and arguments.calibration_tokens == 0:
        raise InputError("--calibration: has no use with --calibration-tokens 0")


def _show_progress(done: int, layers: int) -> None:
    if sys.stderr.isatty():
        print(f"\rquantized {done} of {layers} layers", end="\n" if done == layers else "", file=sys.stderr, flush=True)
