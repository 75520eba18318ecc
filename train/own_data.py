"""Turn your own recordings into a dataroot: python train/own_data.py MANIFEST --out DIR

docs/own-data.md describes the manifest.
"""

import sys

from magicbev.cli.main import main

if __name__ == "__main__":
    main(["ingest", *sys.argv[1:]])
