import subprocess
import sys

# In a process of its own, since libraries that other tests load have signal handlers too.
SCRIPT = """
import signal, time
from stoker.utils.signals import until_signalled

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

with until_signalled():
    Garbage()
    print("dropped")
    time.sleep(20)
    print("slept")
print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
"""


def test_a_signal_that_lands_in_a_finaliser_still_ends_the_block():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert printed.split() == ["dropped", "True"]
