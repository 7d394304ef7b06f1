"""The same as `tlreid train`."""

import sys

from tlreid_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
