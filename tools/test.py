"""The same as `tlreid test`."""

import sys

from tlreid_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
