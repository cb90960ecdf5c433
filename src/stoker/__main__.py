"""Starts the `stoker` command, and `python -m stoker`."""

import signal
import sys


def run() -> None:
    try:
        from stoker.cli.main import main
    except KeyboardInterrupt:  # these imports take a moment, and Typer sees only a later Ctrl-C
        sys.exit(128 + signal.SIGINT)
    main()


if __name__ == "__main__":
    run()
