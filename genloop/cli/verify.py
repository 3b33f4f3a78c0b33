"""`genloop verify`: is this provider's result the exported graph's?"""

from typing import Annotated

import typer

from genloop.cli import flags
from genloop.cli.terminal import table, write


@flags.load_flags("prefix_cache_bytes")
def verify(
    model: flags.ModelArgument,
    reference: Annotated[
        str | None, typer.Option(help="For a compiled package, its original.")
    ] = None,
    *,
    loading: flags.Given,
) -> None:
    """Compare the rewritten graph on a provider with the unmodified graph on the CPU."""
    from genloop.api.loading import LoadOptions
    from genloop.api.verifying import compare_with_reference

    found = compare_with_reference(model, LoadOptions(**loading), reference)
    rows = [
        ("Provider", f"{found.provider}, {found.dtype}"),
        ("Reference", f"the unmodified graph on {found.reference_provider}"),
        (
            "Positions",
            f"{found.positions}" + (f", past the window of {found.window}" if found.window else ""),
        ),
        ("L2", f"{found.l2:.3g}"),
        ("Relative L2", f"{found.relative_l2:.3g} (limit {found.limit:g})"),
        ("At the median position", f"{found.median_l2:.3g}"),
        ("Top-1 agreement", f"{found.top1_agreement:.1%}"),
        ("Result", "PASS" if found.passes else "FAIL"),
    ]
    write(table(rows))
    if found.dtype != "float32" and found.median_l2 <= found.limit < found.relative_l2:
        write(
            "Most positions agree. If the model has experts, rounding may have tipped a near tie "
            "between two of them: verify it in fp32 to tell.\n"
        )
    raise typer.Exit(0 if found.passes else 1)
