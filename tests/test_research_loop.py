import json
import re
import runpy
from pathlib import Path


def test_the_research_loop_lowers_its_held_out_loss(tmp_path, capsys):
    main = runpy.run_path(str(Path(__file__).parent.parent / "examples/research_loop.py"))["main"]
    small = ["cpu_devices=1", "buckets=[{max_len: 64}]", "model.num_hidden_layers=1", "data.batch_documents=4"]
    main([f"output_dir={tmp_path}", "steps=20", *small])
    losses = [float(loss) for loss in re.findall(r"held-out loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 3 and losses[2] < losses[1] < losses[0]
    assert json.loads((tmp_path / "checkpoints/step-00000020/checkpoint.json").read_text())["step"] == 20
