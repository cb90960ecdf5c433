"""Every family is listed, documented and tested."""

from pathlib import Path

from support import families
from support.server import run_stoker
from support.vision import VISION_FAMILIES

from stoker.models import ENCODERS, FAMILIES, LANGUAGE_FAMILIES


def test_the_command_and_the_manual_name_every_model_type():
    listed = run_stoker("models").stdout.replace(",", " ").split()
    manual = (Path(__file__).parents[2] / "docs/reference/models.md").read_text()
    assert [name for name in (*FAMILIES, *ENCODERS) if name not in listed] == []
    assert [name for name in (*FAMILIES, *ENCODERS) if f"`{name}`" not in manual] == []


def test_every_family_has_a_tiny_checkpoint():
    configs = *families.FAMILIES.values(), *(each.config for each in VISION_FAMILIES.values())
    tested = {FAMILIES[each.get("model_type", "llama")] for each in configs}
    assert tested == set(LANGUAGE_FAMILIES)
