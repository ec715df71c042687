"""`python -m branchax` is the `branchax` command."""

import sys

from branchax.cli import main

if __name__ == "__main__":
    sys.exit(main())
