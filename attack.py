"""The same as `sparsegan attack`."""

import sys

from sparsegan.cli.main import main

if __name__ == "__main__":
    main(["attack", *sys.argv[1:]])
