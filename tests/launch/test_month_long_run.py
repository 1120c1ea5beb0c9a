"""The guide's commands, configs and hostfile at toy size, on the rig: over SSH, with everything in a bucket."""

import glob
import json
import os
import random
import re
import signal
import sys
from pathlib import Path

import pytest
from safetensors import safe_open
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer

from benchmarks.rig import ADDRESSES
from hotspa_jax import Trainer, load_config
from hotspa_jax.checkpoint.starts import read_starts
from tests import s3_server, tiny
from tests.launch import test_ssh
from tests.launch.jobs import HOTSPA, ROOT, survivors, wait_for
from tests.launch.test_ssh import built, rig  # noqa: F401

pytestmark = [
    pytest.mark.exhaustive,
    test_ssh.pytestmark[1],
    pytest.mark.skipif(not s3_server.is_installed(), reason="needs minio"),
]

GUIDE = (ROOT / "docs/guides/month-long-run.md").read_text()
SPARE = "10.77.0.3"
WORDS = ["<end>", "<unk>", "user", "assistant", *"abcdefghijkl"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
TOY = "cpu_devices=1", "precision=fp32", "watch.tensorboard=false"
SIZES = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 16}
PRETRAIN = (
    *(f"model.{key}={size}" for key, size in SIZES.items()),
    *("steps=40", "optimizer.lr=0.03", "optimizer.warmup_steps=5", "optimizer.decay_steps=10"),
    *("data.tokenizer=tokenizer", "data.batch_tokens=64"),
)
LONG = "steps=30", "model.max_position_embeddings=64", "data.batch_tokens=128", "optimizer.warmup_steps=2"
OFTEN = "checkpoint.every=1ms"
COPY = """
import sys
from hotspa_jax import storage
from hotspa_jax.storage.clients import client
from tests.buckets import copy
client("s3").makedirs("bucket", exist_ok=True)
copy(*map(storage.locate, sys.argv[1:]))
"""


def write_inputs():
    Path("hosts").write_text("".join(re.findall(r"^10\.0\.0\..*\n", GUIDE, re.M)).replace("10.0.0.", "10.77.0."))
    for name, config in re.findall(r"```yaml\n# (\S+)\n(.*?)```", GUIDE, re.S):
        Path(name).write_text(config)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    Path("tokenizer").mkdir()
    tokenizer.save("tokenizer/tokenizer.json")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "chat_template": TEMPLATE}
    Path("tokenizer/tokenizer_config.json").write_text(json.dumps(settings))
    draw = random.Random(0)

    def text(length):
        first = draw.randrange(12)
        return " ".join(WORDS[4 + (first + n) % 12] for n in range(length))

    kinds = {
        "web": [{"text": text(draw.randint(3, 30))} for _ in range(40)],
        "books": [{"text": text(60)} for _ in range(8)],
        "chats": [{"messages": [{"role": r, "content": text(4)} for r in ("user", "assistant")]} for _ in range(8)],
    }
    for kind, records in kinds.items():
        Path("data", kind).mkdir(parents=True)
        Path("data", kind, "0.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))


def start_store(rig, folder, monkeypatch):  # noqa: F811
    server = s3_server.S3Server(folder)
    server.address = f"{ADDRESSES[0]}:9000"
    for name, value in (server.variables | {"no_proxy": ADDRESSES[0], "XDG_CACHE_HOME": str(folder)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    quiet = dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    keys = {"MINIO_ROOT_USER": s3_server.KEY_ID, "MINIO_ROOT_PASSWORD": s3_server.SECRET, "HOME": str(folder)}
    rig.start(0, [s3_server.program(), "server", "--quiet", "--address", server.address, "s3"], keys | quiet)


def start_spare(rig):  # noqa: F811
    """The rig has two hosts, so the spare is a second address of the first, with an sshd of its own."""
    assert rig.start(0, ["ip", "address", "add", SPARE, "dev", "lo"]).wait() == 0
    config = Path("sshd-spare").resolve()
    config.write_text(Path("sshd-0").read_text().replace(ADDRESSES[0], SPARE).replace("sshd-0", config.name))
    sshd = rig.start(0, [test_ssh.SSHD, "-D", "-f", str(config)])
    wait_for(Path(f"{config}.pid").exists)
    return sshd


def process_1(folder):
    [pid] = [x for x in survivors(folder) if b"HOTSPA_PROCESS_ID=1\0" in Path(f"/proc/{x}/environ").read_bytes()]
    return pid


def await_checkpoint(job, run):
    stored = Path("s3/bucket/runs", run, "checkpoints")  # as MinIO keeps it
    wait_for(lambda: job.poll() is not None or glob.glob(f"{stored}/step-*/checkpoint.json"), 600)  # noqa: PTH207


def devices_and_failures(run):
    return [(start.devices, len(start.failures)) for start in read_starts(Path("runs", run))]


def test_pretrain_lose_a_host_extend_the_context_fine_tune_and_export(rig, tmp_path, monkeypatch, capfd):  # noqa: F811
    def on_first_host(*command):
        assert rig.start(0, command).wait(600) == 0

    def launch(command, *overrides):
        return rig.start(0, [*HOTSPA, *command, *test_ssh.ssh_options(), *TOY, *overrides])

    write_inputs()
    start_store(rig, tmp_path, monkeypatch)
    spare = start_spare(rig)
    on_first_host(sys.executable, "-c", COPY, "data", "s3://bucket")
    pretrain, extend, tune, export = (line.split()[1:] for line in re.findall(r"^hotspa .*", GUIDE, re.M))

    job = launch(pretrain, *PRETRAIN, OFTEN)
    await_checkpoint(job, "pretrain")
    rig.cut_link()
    assert job.wait(900) == 0 and f"{SPARE} takes the place of {ADDRESSES[1]}" in capfd.readouterr().err

    job = launch(extend, *LONG, OFTEN)
    await_checkpoint(job, "long")
    spare.kill()
    os.kill(process_1(tmp_path), signal.SIGKILL)
    assert job.wait(900) == 0 and "leaving out" in capfd.readouterr().err

    Path("hosts").write_text(f"{ADDRESSES[0]}\n")
    assert launch(tune, "data.batch_documents=4").wait(600) == 0
    on_first_host(*HOTSPA, *export)
    assert "warning" not in capfd.readouterr().err
    on_first_host(*HOTSPA, "report", "s3://bucket/runs/pretrain")
    on_first_host(sys.executable, "-c", COPY, "s3://bucket/runs", "runs")

    on_disk = "output_dir=unbroken", "data.files=[data/web]"
    Trainer(load_config("pretrain.yaml", [*TOY, *PRETRAIN, *on_disk])).fit()
    losses, unbroken = ([step["loss"] for step in tiny.metrics(Path(run))] for run in ("runs/pretrain", "unbroken"))
    assert losses == pytest.approx(unbroken, rel=1e-3) and losses[-1] < 0.7 * losses[0]
    assert devices_and_failures("pretrain") == [(2, 0), (2, 1)] and devices_and_failures("long") == [(2, 0), (1, 1)]
    assert read_starts(Path("runs/pretrain"))[1].first_step > 1
    assert ADDRESSES[1] in Path("runs/pretrain/report.html").read_text()
    first_long = tiny.metrics(Path("runs/long"))[0]
    assert first_long["loss"] < 0.8 * losses[0] and first_long["buckets"][-1]["max_len"] > 16
    assert [step["targets"] for step in tiny.metrics(Path("runs/chat"))] == [4 * 5] * 4  # the answers, with their ends
    exported = AutoConfig.from_pretrained("my-model")
    rope = exported.rope_parameters
    assert rope["factor"] * rope["original_max_position_embeddings"] == exported.max_position_embeddings == 64
    assert AutoTokenizer.from_pretrained("my-model").chat_template == TEMPLATE
    with safe_open("my-model/model.safetensors", "numpy") as weights:
        assert weights.get_slice("model.embed_tokens.weight").get_shape() == [16, 8]
