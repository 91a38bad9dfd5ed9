"""The same as `arborec train`."""

import sys

from arborec.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
