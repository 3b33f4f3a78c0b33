"""Manifests, which list the size, metadata and hash of each file in a folder.

With a manifest, a folder can be checked for changes without reading every file.
"""

from pathlib import Path

from genloop_models.store.fingerprints import FileStamp, file_sha256

# Each file's size, its `FileStamp` as text, and its SHA-256, by the file's name within the folder.
Manifest = dict[str, tuple[int, str, str]]

# File managers leave these in a folder that was only looked at.
_IGNORED = (".DS_Store", "Thumbs.db", "desktop.ini", ".directory")


def make_manifest(folder: Path, previous: Manifest | None = None) -> Manifest:
    """Record the size, metadata and SHA-256 of every file in the folder.

    A file's hash is copied from `previous` if the file's size, timestamps and inode are unchanged.
    """
    manifest = {}
    for name, path in manifest_files(folder).items():
        stamp = FileStamp.from_stat(path.stat())  # First, so a write while hashing shows next time.
        _, known_stamp, sha256 = (previous or {}).get(name, (0, "", ""))
        sha256 = sha256 if known_stamp == str(stamp) else file_sha256(path)
        manifest[name] = stamp.size, str(stamp), sha256
    return manifest


def verify_manifest(folder: Path, manifest: Manifest) -> Manifest | None:
    """Check a folder against `manifest`. Return None if a file was added, removed or changed.

    Otherwise, return the manifest updated with each file's current timestamps and inode. Those can
    change while the content does not, as when a folder is restored from a backup. Only files whose
    timestamps or inode changed are hashed, so saving the result speeds up the next check.
    """
    try:
        current = make_manifest(folder, manifest) if sizes_match(folder, manifest) else {}
    except OSError:
        return None
    return current if _hashes(current) == _hashes(manifest) else None


def sizes_match(folder: Path, manifest: Manifest) -> bool:
    """Return whether the folder's file names and sizes match the manifest. No content is read."""
    try:
        sizes = {name: path.stat().st_size for name, path in manifest_files(folder).items()}
    except OSError:
        return False
    return sizes == {name: size for name, (size, _, _) in manifest.items()}


def manifest_files(folder: Path) -> dict[str, Path]:
    """Return every file under `folder` by its relative name, except litter such as .DS_Store."""
    paths = (path for path in folder.rglob("*") if path.name not in _IGNORED and not path.is_dir())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _hashes(manifest: Manifest) -> dict[str, str]:
    return {name: sha256 for name, (_, _, sha256) in manifest.items()}
