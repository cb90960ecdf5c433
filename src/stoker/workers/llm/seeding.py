"""A server's own seed."""

from dataclasses import dataclass
from random import Random

from stoker.core.request import GenerationRequest
from stoker.workers.llm.admission import Admission
from stoker.workers.llm.choice import Choice


@dataclass(kw_only=True)
class SeededAdmission(Admission):
    """Unseeded choices differ from one another, but repeat in a run that admits them in order."""

    random: Random

    def prepare(self, request: GenerationRequest) -> list[Choice]:
        choices = super().prepare(request)
        if request.params.seed is None:
            for choice in choices:
                choice.sequence.noise_seed = self.random.getrandbits(64)
        return choices
