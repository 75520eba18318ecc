"""`python -m magicbev`."""

from magicbev.cli.main import main

main()
