"""The `stoker` command, with faults that a test turns on by making files in $SWITCHES.

hold-loading: loading waits. hold: the next step waits. slow: each step takes longer.
crash: the next step fails. no-memory: hardly any memory is free.
"""

import os
import time
from pathlib import Path


def main():
    from stoker import host
    from stoker.api import serve
    from stoker.cli.main import main
    from stoker.workers.llm.text_engine import TextEngine

    switches = Path(os.environ["SWITCHES"])
    load, step = serve.load_text_engine, TextEngine.step

    def wait_while(name):
        while (switches / name).exists():
            time.sleep(0.01)

    def rigged_load(config):
        wait_while("hold-loading")
        return load(config)

    def rigged_step(self):
        wait_while("hold")
        if (switches / "slow").exists():
            time.sleep(0.1)
        if (switches / "crash").exists():
            raise RuntimeError("the device fell off")
        return step(self)

    serve.load_text_engine, TextEngine.step = rigged_load, rigged_step
    if (switches / "no-memory").exists():
        host.free_memory = lambda *_: 1000
    main()


if __name__ == "__main__":
    main()
