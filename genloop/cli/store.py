"""`genloop list`, `pull` and `rm`, which list, download and remove this machine's models."""

import difflib
import json
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from genloop.cli import flags
from genloop.cli.terminal import format_table, note, write
from genloop_models.errors import ArgumentError, GenloopError, format_bytes

if TYPE_CHECKING:
    from genloop_models.source.inventory import Inventory
    from genloop_models.source.stored import StoredModel

FORMAT_VERSION = 1
_PULL_FLAGS = ("provider", "adapter", "drafter", "device_id", "ep_library")


def list_models(as_json: flags.AsJson = False) -> None:
    """List stored models, with their sizes and last use."""
    from genloop_models.source.inventory import Inventory

    entries = Inventory().entries()
    if as_json:
        listing = {"format_version": FORMAT_VERSION, "models": list(map(_as_json, entries))}
        write(json.dumps(listing, indent=2) + "\n")
        return
    header = "NAME", "ID", "KIND", "PRECISION", "SIZE", "LAST USED", "STATUS"
    write(format_table([header, *map(_as_row, entries)]))
    if not entries:
        note("No models are stored yet. `genloop pull MODEL` fetches one.")


@flags.add_model_argument(help_text="A Hub id, or a checkpoint's folder.")
@flags.add_load_flags(*(name for name in flags.LOAD_FLAGS if name not in _PULL_FLAGS))
def pull(
    model: str,
    precision: Annotated[
        str | None, typer.Option("--precision", "-p", help=flags.help_for("precision"))
    ] = None,
    *,
    load_args: flags.FlagValues,
) -> None:
    """Download or update a model, and convert it.

    If you give --precision, it becomes the default for later loads of this model.
    """
    from genloop.runtime.loading import LoadOptions, plan_model
    from genloop_models.source import hub
    from genloop_models.source.opening import local_path

    options = LoadOptions(precision=precision, **load_args).checked()
    device = options.planning_device()
    named = [name for name in (model, options.adapter, options.drafter) if name is not None]
    hub_ids = [str(name) for name in named if local_path(name) is None]
    replaced = [old for hub_id in hub_ids if (old := hub.update(hub_id))]
    finder = options.make_finder(model, device)
    finder.look_for_update()
    planned = plan_model(device, model, options)
    planned.files.close()
    finder.save_default_precision(planned.package)
    note(f"{model} is ready, in {planned.prepared.plan.precision} for {device.provider.name}.")
    for name in replaced:
        note(f"The version before is still stored. To remove it: genloop rm {name}")


def remove(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help="A Hub id, a folder, or an ID from `genloop list`."),
    ] = None,
    more: Annotated[
        list[str] | None, typer.Option("--model", "-m", help="The same as MODEL.")
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option("--precision", "-p", help="Remove only the conversions to this precision."),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Remove downloads without asking.")
    ] = False,
    keep_download: Annotated[
        bool, typer.Option("--keep-download", help="Keep downloads without asking.")
    ] = False,
) -> None:
    """Remove a model's downloads, conversions and rewritten graphs.

    A model folder that you created yourself is never touched.
    """
    from genloop_models.source.inventory import Inventory

    if not (names := [*(models or ()), *(more or ())]):
        raise typer.BadParameter("Give a model, as an argument or with --model.")
    if yes and keep_download:
        raise ArgumentError("Give --yes or --keep-download, not both.")
    # Every name is checked and every question asked before anything is deleted.
    inventory = Inventory()
    found = {e.path: e for name in names for e in _find_stored(inventory, name, precision)}
    kept = [
        entry
        for entry in found.values()
        if entry.kind == "download" and not yes and (keep_download or not _confirm_removal(entry))
    ]
    unwanted = [entry for entry in found.values() if entry not in kept]
    try:
        for entry in unwanted:
            inventory.require_removable(entry)
    except GenloopError as cause:
        raise GenloopError(f"Nothing was removed. {cause}") from None
    failed = False
    for entry in unwanted:
        try:
            inventory.remove(entry)
        except (GenloopError, OSError) as error:
            note(f"error: {error}")
            failed = True
        else:
            note(f"Removed {_describe(entry)}.")
    for entry in kept:
        note(f"Kept {_describe(entry)}. --yes removes it.")
    raise typer.Exit(int(failed or len(kept) == len(found)))


def _find_stored(inventory: "Inventory", name: str, precision: str | None) -> list["StoredModel"]:
    """Return the stored downloads, conversions and rewritten graphs that match a model's name.

    If `precision` is given, only conversions to that precision match. If nothing matches, raise an
    error that suggests similar names.
    """
    entries = inventory.matching(name)
    if precision:
        entries = [e for e in entries if (e.kind, e.precision) == ("conversion", precision)]
    if entries:
        return entries
    others = {entry.name for entry in inventory.entries()} - {name}
    near = [other for other in sorted(others) if name and name.lower() in other.lower()]
    near = near[:3] or difflib.get_close_matches(name, others, 1, 0.8)
    what = f"{name} in {precision}" if precision else name
    advice = f"Did you mean {' or '.join(near)}?" if near else "See `genloop list`."
    raise ArgumentError(f"Nothing is stored for {what}, so nothing was removed. {advice}")


def _confirm_removal(download: "StoredModel") -> bool:
    """Ask the user whether to remove a downloaded model.

    Return False if there is no input to read, as in a script.
    """
    note(
        f"Other programs, such as transformers, share {_describe(download)}, in "
        f"{download.path}.\nRemove it? [y/N] ",
        end="",
    )
    try:
        return input().strip().lower() in ("y", "yes")
    except (EOFError, RuntimeError):  # RuntimeError means that there is no stdin at all.
        note("")
        return False


def _describe(entry: "StoredModel") -> str:
    kind = f"{entry.precision} conversion" if entry.kind == "conversion" else entry.kind
    return f"the {kind} of {_full_name(entry)} ({format_bytes(entry.size)})"


def _full_name(entry: "StoredModel") -> str:
    if entry.adapter == entry.name:
        return f"{entry.name} + its adapter"
    return f"{entry.name} + {entry.adapter}" if entry.adapter else entry.name


def _as_row(entry: "StoredModel") -> tuple[str, ...]:
    return (
        _full_name(entry),
        entry.id,
        f"{entry.kind} for {entry.provider}" if entry.provider else entry.kind,
        entry.precision or "-",
        format_bytes(entry.size),
        f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}",
        entry.status,
    )


def _as_json(entry: "StoredModel") -> dict[str, Any]:
    last_used = datetime.fromtimestamp(entry.last_used).astimezone()
    return {
        "name": entry.name,
        "id": entry.id,
        "kind": entry.kind,
        "precision": entry.precision,
        "provider": entry.provider,
        "adapter": entry.adapter,
        "size_bytes": entry.size,
        "last_used": last_used.isoformat(timespec="seconds"),
        "status": entry.status,
        "path": str(entry.path),
        "source": str(entry.source) if entry.source else None,
    }
