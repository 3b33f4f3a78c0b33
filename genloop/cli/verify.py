"""`genloop verify`: checks a provider's logits against reference logits.

The reference is the unmodified ONNX graph, run on the CPU.
"""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from genloop.cli import flags
from genloop.cli.terminal import format_table, write

if TYPE_CHECKING:
    from genloop.verify.comparison import LogitComparison
    from genloop.verify.verification import Verification


@flags.add_model_argument()
@flags.add_load_flags("prefix_cache_bytes")
def verify(
    model: str,
    reference: Annotated[
        str | None, typer.Option(help="The uncompiled model to check a compiled model against.")
    ] = None,
    length: Annotated[
        int | None,
        typer.Option("--length", "-l", help="Tokens of text. Default: more than a sliding window."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    *,
    load_args: flags.FlagValues,
) -> None:
    """Check that a model computes correct logits on an execution provider.

    The logits are compared with those from the CPU, running the ONNX graph without genloop's
    optimizations. The built-in test inputs cover text, media, batching and speculative decoding.
    """
    from genloop.runtime.loading import LoadOptions
    from genloop.verify import verification

    result = verification.verify(model, LoadOptions(**load_args), reference, length)
    write(json.dumps(result.as_json(), indent=2) + "\n" if as_json else _as_text(result))
    raise typer.Exit(0 if result.passes else 1)


def _as_text(result: "Verification") -> str:
    summary = [
        ("Provider", f"{result.provider}, {result.dtype}"),
        ("Reference", "the unmodified graph on cpu"),
        ("Decoding", "genloop's fused kernels" if result.is_fused else "the provider's kernels"),
    ]
    if result.verdict:
        summary.append(("The fused kernels' trial", str(result.verdict)))
    parts = [format_table(summary)]
    parts += [format_table(_comparison_rows(*item)) for item in result.comparisons.items()]
    parts += [f"{check.capitalize()}: FAIL. {error}\n" for check, error in result.errors.items()]
    if any(each.rerouted and not each.passes for each in result.comparisons.values()):
        parts += ["Near ties between experts may have caused this. Verify in fp32 to tell.\n"]
    if result.unchecked:
        parts += ["".join(f"Not checked: {k}, as {why}.\n" for k, why in result.unchecked.items())]
    return "\n".join([*parts, format_table([("Result", "PASS" if result.passes else "FAIL")])])


def _comparison_rows(check: str, comparison: "LogitComparison") -> list[tuple[str, str]]:
    past = f", past the window of {comparison.window}" if comparison.window else ""
    rows = [
        (check.capitalize(), "PASS" if comparison.passes else "FAIL"),
        ("Positions", f"{comparison.positions}{past}"),
        ("L2", f"{comparison.l2:.3g}"),
        ("Relative L2", f"{comparison.relative_l2:.3g} (limit {comparison.tolerance:g})"),
        ("At the median position", f"{comparison.median_l2:.3g}"),
        ("Top-1 agreement", f"{comparison.top1_agreement:.1%}"),
    ]
    if comparison.rerouted:
        rerouted = f"{comparison.rerouted}; after the first, only the median error must pass"
        rows.insert(4, ("Rerouted positions", rerouted))
    if comparison.features_l2 is not None:
        encoder = "Audio encoder" if check == "audio" else "Vision encoder"
        rows.append((encoder, f"{comparison.features_l2:.3g} (limit {comparison.tolerance:g})"))
    return rows
