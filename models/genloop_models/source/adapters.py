"""Finding a LoRA adapter, and the checkpoint that it was trained on."""

from pathlib import Path, PureWindowsPath

from genloop_models.errors import ModelError
from genloop_models.files import has_file, resolve_package_file
from genloop_models.package.adapter import BASE_MODEL_KEY, CONFIG, FILES, WEIGHTS, Adapter
from genloop_models.package.section import Section
from genloop_models.source import hub
from genloop_models.store.fingerprints import digest, file_fingerprint, file_sha256
from genloop_models.store.memos import memoise_on_disk

BASE_MODEL_HINT = "Give the base as the model, and this as its adapter (--adapter)."


def find_adapter(name: str, path: Path | None) -> Adapter:
    """Read a LoRA adapter from a local path or from the Hugging Face Hub.

    `path` is the adapter's folder, or its config or weights file. If `path` is None, `name` is the
    Hub id to download.
    """
    if path is None:
        return read_adapter(hub.fetch(name, "adapter", download_adapter)[0], name)
    folder = path.parent if path.name in (CONFIG, WEIGHTS) else path
    return read_adapter(folder, str(folder))


def download_adapter(repo_files: list[str], download: hub.Downloader) -> None:
    download([name for name in FILES if name in repo_files])


def read_adapter(folder: Path, name: str) -> Adapter:
    """Read the LoRA adapter in `folder`.

    `name` is the adapter's Hub id or absolute path. An unsupported adapter raises ModelError here,
    before its base model is downloaded.
    """
    from genloop_models.checkpoint.lora import read_lora_settings

    if not has_file(folder, CONFIG):
        raise ModelError(f"{name} is no adapter: it lacks {CONFIG}. Give a folder that PEFT saved.")
    read_lora_settings(folder)
    if not has_file(folder, WEIGHTS):
        raise ModelError(
            f"The adapter {name} lacks {WEIGHTS}. genloop does not read adapter_model.bin, which "
            "can run code; PEFT's save_pretrained writes safetensors."
        )
    paths = {file: resolve_package_file(folder, file) for file in FILES if has_file(folder, file)}

    def hashed() -> str:
        return digest(*((file, file_sha256(path)) for file, path in paths.items()))

    content = memoise_on_disk(f"adapter {file_fingerprint(paths.values())}", hashed, str)
    return Adapter(folder, name, content)


def base_model_of(adapter: Adapter) -> str | Path:
    """Return the folder or Hub id of the base model that a LoRA adapter's config names.

    A relative path such as `base` is looked for in the current directory, as PEFT does, and then
    next to the adapter's folder. An adapter from the Hub may name only a Hub id, never a path.
    """
    config = Section.read(adapter.folder, CONFIG)
    if not (base := config.get(BASE_MODEL_KEY, str)):
        raise ModelError(
            f"{adapter.name} is an adapter that has no {BASE_MODEL_KEY}. {BASE_MODEL_HINT}"
        )
    if adapter.name == str(adapter.folder):
        for folder in (Path(base), adapter.folder.parent / base):
            if not _is_on_other_share(folder, adapter.folder) and has_file(folder, "config.json"):
                return folder.absolute()
    revision = config.get("revision", str)
    if hub.HUB_ID.fullmatch(hub_id := f"{base}@{revision}" if revision else base):
        return hub_id
    raise ModelError(
        f"{adapter.name} is an adapter of {base!r:.200}, which is neither a checkpoint's folder "
        f"nor a Hub id. {BASE_MODEL_HINT}"
    )


def _is_on_other_share(path: Path, trusted_path: Path) -> bool:
    """Return whether `path` may be on a Windows network share other than that of `trusted_path`.

    An untrusted config could give a path on any host. Windows would contact that host as soon as
    genloop checked whether the path exists.
    """
    theirs, ours = PureWindowsPath(str(path)), PureWindowsPath(str(trusted_path))
    is_other_share = theirs.drive.startswith("\\") and theirs.drive.lower() != ours.drive.lower()
    return is_other_share or theirs.parts[1:2] == ("??",)  # \??\UNC\host is the kernel's spelling.
