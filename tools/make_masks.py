"""The same as `tlreid make-masks`."""

import sys

from tlreid_ext.cli import main

if __name__ == "__main__":
    sys.exit(main(["make-masks", *sys.argv[1:]]))
