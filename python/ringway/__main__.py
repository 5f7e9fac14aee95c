"""`python -m ringway` is the `ringway` command."""

from ringway.cli import main

main(prog_name="ringway")
