"""Train the generator or its autoencoder: accelerate launch train/generator.py RECIPE --out DIR [key=value ...]"""

import sys

from magicbev.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
