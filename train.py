"""The same as `sparsegan train`."""

import sys

from sparsegan.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
