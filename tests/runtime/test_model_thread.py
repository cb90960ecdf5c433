"""How the models of one process share its cores, and outlive each other's faults."""

import threading

import pytest
from support.server import PATIENCE

from stoker.runtime.model_thread import FairShare, ModelThread


def run(share, step_lengths, duration):
    """Each model is named by the length of its step. Returns the time that each one got."""
    used = dict.fromkeys(step_lengths, 0)
    while sum(used.values()) < duration:
        model = share.choose(step_lengths)
        share.charge(model, model)
        used[model] += model
    return used


def test_models_get_equal_time_whatever_their_steps_take():
    assert run(FairShare(), [1, 20], 2000) == pytest.approx({1: 1000, 20: 1000}, abs=20)


def test_being_idle_earns_no_credit():
    share = FairShare()
    run(share, [1], 5000)
    assert run(share, [1, 2], 100) == pytest.approx({1: 50, 2: 50}, abs=2)


class Model:
    def __init__(self, fault=None):
        self.is_busy, self.fault, self.crashes, self.ended = True, fault, [], threading.Event()

    def step(self):
        if self.fault:
            raise self.fault
        self.is_busy = False
        self.ended.set()

    def crash(self, error):
        self.crashes.append(error)
        self.ended.set()


@pytest.mark.parametrize("fault", [RuntimeError("fell off"), BaseException("a panic in Rust")])
def test_a_model_that_crashes_stops_no_other(fault):
    thread, broken, sound = ModelThread(), Model(fault), Model()
    thread.add(broken)
    assert broken.ended.wait(PATIENCE)
    thread.call(broken, broken.step)
    thread.add(sound)
    assert sound.ended.wait(PATIENCE)
    thread.close()
    assert (broken.crashes, sound.crashes) == ([broken.fault], [])
