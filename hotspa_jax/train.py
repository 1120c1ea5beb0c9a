"""`python -m hotspa_jax.train --config FILE [key=value ...]`"""

import sys

from hotspa_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
