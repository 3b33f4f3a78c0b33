"""Refusing a download, before it starts, if the disks have no room for it and its conversion."""

import shutil
from pathlib import Path

from genloop_models.errors import GenloopError, format_bytes


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser()


def require_room(name: str, download: int, conversion: int = 0, output: Path | None = None) -> None:
    """The sizes are in bytes. The conversion goes to `output`, which may be on another disk."""
    downloads = _nearest_folder(hub_cache())
    conversions = _nearest_folder(output) if output and conversion else None
    needs = [(downloads, download, "its download", "point HF_HOME at another disk")]
    if conversions and conversions.stat().st_dev == downloads.stat().st_dev:
        what = f"a download of {format_bytes(download)} and its conversion"
        remedy = "use a smaller precision, or point HF_HOME or GENLOOP_CACHE at another disk"
        needs = [(downloads, download + conversion, what, remedy)]
    elif conversions:
        remedy = "use a smaller precision, or choose another folder (GENLOOP_CACHE moves the cache)"
        needs.append((conversions, conversion, "its conversion", remedy))
    for folder, needed, what, remedy in needs:
        if (free := shutil.disk_usage(folder).free) < needed:
            raise GenloopError(
                f"The disk is too full for {name}: it needs {format_bytes(needed)} for {what}, and "
                f"{format_bytes(free)} is free at {folder}. No weights were downloaded. Free some "
                f"space, {remedy}."
            )


def _nearest_folder(path: Path) -> Path:
    path = path.absolute()
    return next((folder for folder in (path, *path.parents) if folder.exists()), Path.cwd())
