import signal
import time

from stoker.core.signals import until_signalled


def test_a_signal_that_lands_in_a_finaliser_still_ends_the_block():
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    handler, steps = signal.getsignal(signal.SIGTERM), []
    with until_signalled():
        Garbage()
        steps.append("dropped")
        time.sleep(20)
        steps.append("slept")
    assert steps == ["dropped"]
    assert signal.getsignal(signal.SIGTERM) is handler
