"""Time a model's layers on the present devices, for the planner to use instead of a datasheet."""

import argparse
from pathlib import Path

from hotspa_jax.cli.arguments import add_config
from hotspa_jax.config import load_config
from hotspa_jax.errors import InputError


def declare(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="CSV", help="other GPUs' lines in it are kept")


def run(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides)
    from hotspa_jax.console import RunConsole
    from hotspa_jax.costs.profiles import read_profile, write_profile
    from hotspa_jax.distributed import peers
    from hotspa_jax.meshes.devices import job_devices
    from hotspa_jax.step.hardware import start_backend
    from hotspa_jax.tools.new_model import model_of
    from hotspa_jax.tools.profile import measure

    start_backend(config.cpu_devices)
    out = arguments.out
    console = RunConsole(quiet=peers.rank() > 0)
    lines = []
    with peers.together():
        model = model_of(config)
        earlier = read_profile(out).measurements if peers.rank() == 0 and out.exists() else []
        if peers.rank() == 0 and not out.parent.is_dir():
            raise InputError(f"--out {out}: there is no folder {out.parent}")
    for line in measure(config.for_context(model.context), model, *job_devices(config.cpu_devices)):
        size = f"{line.micro_batch_size} x {line.tokens:,} tokens"
        forward, backward = line.seconds
        console.print(f"tp {line.tp}  {line.layer_kind:9} {size:>18}  {1e3 * forward:9.2f} + {1e3 * backward:.2f} ms")
        lines.append(line)
    with peers.together():
        if peers.rank() == 0:
            others = [line for line in earlier if (line.model, line.gpu) != (lines[0].model, lines[0].gpu)]
            write_profile(out, [*others, *lines])
    console.print(f"wrote {out}; give it to hotspa plan as --profile, or to buckets: auto as planner.profile")
