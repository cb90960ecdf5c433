"""`stoker models`."""


def models() -> None:
    """List the supported model families."""
    from rich.console import Console
    from rich.table import Table

    from stoker.models import ENCODERS, LANGUAGE_FAMILIES

    table = Table("Language models", "model_type in config.json", box=None, pad_edge=False)
    for family in LANGUAGE_FAMILIES:
        table.add_row(family.title, ", ".join(family.model_types))
    Console().print(table)
    print(f"\nEmbedders and rerankers: {', '.join(ENCODERS)}")
