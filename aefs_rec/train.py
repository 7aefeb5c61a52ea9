"""What TorchX and torchrun start on every rank: `aefs train`."""

import sys

from aefs_rec.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
