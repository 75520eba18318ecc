"""Train a head: accelerate launch train/head.py RECIPE --out DIR [key=value ...]"""

import sys

from magicbev.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
