"""The guide's recipe at toy size, on the rig: its configs, over SSH, with everything in a bucket."""

import json
import random
import re
import sys
from pathlib import Path

import pytest
from safetensors import safe_open
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.rig import ADDRESSES
from hotspa_jax import Trainer, load_config
from tests import s3_server, tiny
from tests.launch import test_ssh
from tests.launch.jobs import HOTSPA, ROOT, wait_for
from tests.launch.test_ssh import built, launch, rig  # noqa: F401

pytestmark = [
    pytest.mark.exhaustive,
    test_ssh.pytestmark[1],
    pytest.mark.skipif(not s3_server.is_installed(), reason="needs minio"),
]

WORDS = ["<end>", "<unk>", "user", "assistant", *"abcdefghijkl"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
TOY = "cpu_devices=1", "precision=fp32", "watch.tensorboard=false"
PRETRAIN = (
    "model={vocab_size: 16, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 2, "
    "max_position_embeddings: 16}",
    *("steps=60", "optimizer.lr=0.03", "optimizer.warmup_steps=5", "optimizer.decay_steps=20", "checkpoint.every=10"),
    *("data.tokenizer=tokenizer", "data.max_len=null", "data.batch_tokens=64"),
)
COPY = """
import sys
from hotspa_jax import storage
from hotspa_jax.storage.clients import client
from tests.buckets import copy
client("s3").makedirs("bucket", exist_ok=True)
copy(*map(storage.locate, sys.argv[1:]))
"""


def write_inputs():
    guide = (ROOT / "docs/guides/month-long-run.md").read_text()
    for name, config in re.findall(r"```yaml\n# (\S+)\n(.*?)```", guide, re.S):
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


def test_pretrain_lose_a_host_extend_the_context_fine_tune_and_export(rig, tmp_path, monkeypatch, capfd):  # noqa: F811
    def on_first_host(*command):
        assert rig.start(0, command).wait(600) == 0

    write_inputs()
    server = s3_server.S3Server(tmp_path / "s3")
    server.address = f"{ADDRESSES[0]}:9000"
    for name, value in (server.variables | {"no_proxy": ADDRESSES[0], "XDG_CACHE_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    quiet = dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER"), "off")
    keys = {"MINIO_ROOT_USER": s3_server.KEY_ID, "MINIO_ROOT_PASSWORD": s3_server.SECRET, "HOME": str(tmp_path)}
    rig.start(0, ["minio", "server", "--quiet", "--address", server.address, "s3"], keys | quiet)
    on_first_host(sys.executable, "-c", COPY, "data", "s3://bucket")

    # The lost host takes along a device that tp 2 needs, and the bucket is all that says how long a document may be.
    buckets = "buckets=[{max_len: 16, tp: 2}]"
    job = launch(rig, "pretrain.yaml", "--restarts=2", *TOY, *PRETRAIN, buckets)
    stored = Path("s3/bucket/runs/pretrain/checkpoints")  # as MinIO keeps it
    wait_for(lambda: job.poll() is not None or any(stored.glob("step-*/checkpoint.json")), 600)
    rig.cut_link()
    status = job.wait(900)
    said = capfd.readouterr().err
    assert status == 0 and f"leaving out {ADDRESSES[1]}" in said and "planning for the devices that are left" in said

    Path("hosts").write_text(f"{ADDRESSES[0]}\n")
    longer = "steps=3", "model.max_position_embeddings=64", "data.batch_tokens=128", "optimizer.warmup_steps=0"
    assert launch(rig, "long.yaml", *TOY, *longer).wait(600) == 0
    assert launch(rig, "chat.yaml", *TOY, "data.batch_documents=4").wait(600) == 0
    on_first_host(*HOTSPA, "export", "s3://bucket/runs/chat", "my-model")
    on_first_host(sys.executable, "-c", COPY, "s3://bucket/runs", "runs")

    on_disk = "output_dir=unbroken", "data.files=[data/web]", "buckets=[{max_len: 16}]"
    Trainer(load_config("pretrain.yaml", [*TOY, *PRETRAIN, *on_disk, "checkpoint.every=60"])).fit()
    losses, unbroken = ([step["loss"] for step in tiny.metrics(Path(run))] for run in ("runs/pretrain", "unbroken"))
    assert losses == pytest.approx(unbroken, rel=0.01) and losses[-1] < 0.7 * losses[0]
    before, after = json.loads(Path("runs/pretrain/starts.json").read_text())["starts"]
    assert (before["devices"], after["devices"], len(after["failures"])) == (2, 1, 1) and after["first_step"] > 1
    first_long = tiny.metrics(Path("runs/long"))[0]
    assert first_long["loss"] < 0.8 * losses[0] and first_long["buckets"][-1]["max_len"] > 16
    assert [step["targets"] for step in tiny.metrics(Path("runs/chat"))] == [4 * 5] * 4  # the answers, with their ends
    assert json.loads(Path("my-model/config.json").read_text())["max_position_embeddings"] == 64
    with safe_open("my-model/model.safetensors", "numpy") as weights:
        assert weights.get_slice("model.embed_tokens.weight").get_shape() == [16, 8]
