"""A research loop: your own optimizer and documents, held-out loss when you want it, and your own rule to stop.

python examples/research_loop.py [key=value ...]
"""

import random
import sys
from pathlib import Path

import optax

from hotspa_jax import Trainer, load_config

DEMO = Path(__file__).parent.parent / "configs/demo.yaml"


def counting(draw: random.Random) -> str:
    """Such as "17 18 19 20". Most are short and a few are long."""
    start, count = draw.randrange(100), min(int(8 * draw.paretovariate(1)), 200)
    return " ".join(map(str, range(start, start + count)))


def main(overrides: list[str]) -> None:
    draw = random.Random(0)
    documents, held_out = [counting(draw) for _ in range(1000)], [counting(draw) for _ in range(50)]
    config = load_config(DEMO, ["output_dir=runs/research", "steps=60", "optimizer={}", "data.files=[]", *overrides])
    # Layers are stacked, so choose weights by name and not by their count of dimensions.
    lion = optax.lion(1e-3, weight_decay=0.1, mask=lambda weights: {name: "norm" not in name for name in weights})
    trainer = Trainer(config, optimizer=lion, documents=documents)

    best = trainer.evaluate(held_out)["loss"]
    print(f"step {trainer.steps_done}: held-out loss {best:.3f}")
    while trainer.steps_done < trainer.steps:
        metrics = trainer.step()
        if metrics["step"] % 10 == 0:
            loss = trainer.evaluate(held_out)["loss"]
            print(f"step {metrics['step']}: loss {metrics['loss']:.3f}, held-out loss {loss:.3f}")
            if loss > 0.98 * best:
                break
            best = loss
    trainer.save()
    trainer.close()

    prompt = "41 42 43"
    print(f"after {prompt!r} comes {chr(trainer.model(list(prompt.encode()))[-1].argmax())!r}")


if __name__ == "__main__":
    main(sys.argv[1:])
