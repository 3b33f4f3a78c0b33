"""`genloop doctor`: shows what is installed, which devices there are, and what to do next."""

import json
from typing import Annotated, Any

import typer

from genloop.cli import flags
from genloop.cli.terminal import format_table, write
from genloop_models.errors import format_bytes


def doctor(
    libraries: Annotated[
        list[str] | None,
        typer.Option(
            "--ep-library", "-epl", help="Check that this provider plugin loads. May be repeated."
        ),
    ] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Show versions, providers and devices, and what to install."""
    from genloop.report.diagnosis import diagnose

    facts = diagnose(libraries or ())
    write(json.dumps(facts, indent=2) + "\n" if as_json else _as_text(facts))
    raise typer.Exit(1 if facts["problems"] else 0)


def _as_text(facts: dict[str, Any]) -> str:
    from genloop.report.diagnosis import EXTRAS, fused_kernel_lines

    versions = [("Python", f"{facts['python']} on {facts['platform']}")]
    for name, version in facts["packages"].items():
        extra = f" (the `{EXTRAS[name]}` extra)" if name in EXTRAS else ""
        versions.append((name, version or f"not installed{extra}"))
    versions.append(("Cache", facts["cache"]))

    providers = []
    for entry in facts["providers"]:
        lines = [_describe(device) for device in entry["devices"]] or [entry["error"]]
        if entry["library"] and entry["devices"]:
            lines = [f"{line}, through {entry['library']}" for line in lines]
        providers += [(entry["name"], line) for line in lines]
        for device in entry["devices"]:
            providers += [("Fused kernels", line) for line in fused_kernel_lines(device)]
    providers.append(("HIP runtime", facts["hip_runtime"] or "not checked"))
    providers.append(("ROCTx", facts["roctx"] or "not found, so `bench` marks no phases"))

    problems = "".join(f"\nproblem: {problem}\n" for problem in facts["problems"])
    return f"{format_table(versions)}\n{format_table(providers)}{problems}"


def _describe(device: dict[str, Any]) -> str:
    parts = [f"device {device['index']}: {device['description']}"]
    if device["free_bytes"]:
        parts.append(f"{format_bytes(device['free_bytes'])} free")
    if not device["is_hardware"]:
        parts.append('a software adapter, which "auto" passes over')
    return ", ".join(parts)
