"""Checks and times everything on one GPU: both kernels and then a whole run, each beside its peers.

    python benchmarks/gpu.py [--lengths FILE] [--toy]

The two benchmarks' own time limits add up to less than ten minutes.
"""

import json
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    results = {}
    for name in ("attention", "one_gpu"):
        command = [sys.executable, str(Path(__file__).with_name(f"{name}.py")), *sys.argv[1:]]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        *lines, last = done.stdout.splitlines() or [""]
        print(*lines, sep="\n", flush=True)
        results[name] = {"failed": done.returncode} if done.returncode else json.loads(last)
    print(json.dumps(results))
