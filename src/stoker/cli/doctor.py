"""`stoker doctor`."""

import typer


def doctor() -> None:
    """Report the CPU, back ends, devices, hosts and plugin state. Fails on a fault in them."""
    from stoker.cli.diagnosis import diagnose

    sections = diagnose()
    for title, findings in sections.items():
        print(title)
        for name, text, is_fault in findings:
            print(f"  {name:<12}{'error: ' * is_fault}{text}")
    if any(finding.is_fault for findings in sections.values() for finding in findings):
        raise typer.Exit(1)
