import sys

from torchgd.selftest.command import main

if __name__ == "__main__":
    sys.exit(main())
