"""The `stoker` command, with faults that a test turns on by making files in $SWITCHES.

hold-loading: loading waits. hold: the next step waits. slow: each step takes longer.
crash: the next step fails. no-memory: hardly any memory is free.
unwell: routers' health checks fail. stall: choice i of a request whose cache salt is "stall-N"
falls silent after N + i tokens.
"""

import os
import time
from pathlib import Path


def main():
    from stoker.cli.main import main
    from stoker.protocol.errors import UnavailableError
    from stoker.runtime import registry
    from stoker.runtime.generation.llm_engine import LLMEngine
    from stoker.runtime.generation.worker import LLMWorker
    from stoker.utils import host

    switches = Path(os.environ["SWITCHES"])
    load, step, status = registry.load_models, LLMEngine.step, LLMWorker.status

    def wait_while(name):
        while (switches / name).exists():
            time.sleep(0.01)

    def rigged_load(*arguments):
        wait_while("hold-loading")
        return load(*arguments)

    def rigged_step(self):
        wait_while("hold")
        if (switches / "slow").exists():
            time.sleep(0.1)
        if (switches / "crash").exists():
            raise RuntimeError("the device fell off")
        outcomes = step(self)
        if (switches / "stall").exists():
            self.abort([choice for choice, _ in outcomes if is_to_stall(choice)])
        return outcomes

    def is_to_stall(choice):
        word, _, count = (choice.sequence.cache_salt or "").partition("-")
        return word == "stall" and choice.num_output_tokens >= int(count) + choice.index

    async def rigged_status(self):
        if (switches / "unwell").exists():
            raise UnavailableError("it feels unwell")
        return await status(self)

    LLMWorker.status = rigged_status
    registry.load_models, LLMEngine.step = rigged_load, rigged_step
    if (switches / "no-memory").exists():
        host.free_memory = lambda *_: 1000
    main()


if __name__ == "__main__":
    main()
