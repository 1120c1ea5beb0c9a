"""`python -m hotspa_jax`"""

import sys

from hotspa_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
