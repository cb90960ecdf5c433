"""A server's own seed."""

from dataclasses import dataclass
from random import Random

from stoker.protocol.request import GenerationRequest
from stoker.runtime.generation.input_processor import InputProcessor
from stoker.runtime.generation.output_processor import OutputProcessor


@dataclass(kw_only=True)
class SeededAdmission(InputProcessor):
    """Unseeded choices differ from one another, but repeat in a run that admits them in order."""

    random: Random

    def prepare(self, request: GenerationRequest) -> list[OutputProcessor]:
        choices = super().prepare(request)
        if request.params.seed is None:
            for choice in choices:
                choice.sequence.noise_seed = self.random.getrandbits(64)
        return choices
