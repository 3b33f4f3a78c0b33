"""Removes user names, host names, secrets and private paths from a report."""

import getpass
import os
import re
import socket
import sysconfig
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import genloop
import genloop_kv
import genloop_models
from genloop.bench.variables import is_secret_name
from genloop.report import secrets
from genloop_models.errors import ModelError
from genloop_models.files import cache_dir
from genloop_models.package.adapter import BASE_MODEL_KEY, CONFIG
from genloop_models.package.section import Section
from genloop_models.source import hub
from genloop_models.source.opening import METADATA_FILES

_SEPARATOR = r"[\\/]+"  # A Windows path's backslashes are doubled where it is quoted by repr.
_WORD = r"""[^\s\\/"<>|:*?]+"""
_BOUNDARY = r"(?:(?<![\w./\\])|(?<=-[A-Z]))"  # A path may also follow a compiler's flag: -I/x.
# Stands for a known folder, until its whole path is replaced.
_KNOWN_FOLDER_MARKER = re.compile(r"\0(\d+)\0")
# A path starts at a drive, a share, the root, a home, the working folder or a known folder.
_START = rf"(?:{_BOUNDARY}(?:[A-Za-z]:[\\/]|\\\\|/|~\w*[\\/]|\.\.?[\\/])(?=\S)|\0\d+\0)"
# Where a path ends is a guess, which errs towards taking more: a folder may have eight words.
_NAME = rf"{_WORD}(?: +(?!\0|\.\.?[\\/]){_WORD}){{0,7}}"
_FOLDERS = rf"[\\/]*(?:{_NAME}{_SEPARATOR})*"
# A relative path is a word with a separator after it, or the name of a file of data.
_FIRST_WORD = r"""(?<![^\s"'`<>|:*?=(\[{,;])[^\s\\/"'`<>|:*?=(\[{,;\0]+"""
_DATA_SUFFIX = r"\.(?:onnx(?:[._]data)?|safetensors|gguf|bin|json|png|jpe?g|webp|txt|csv)\b"
# The last name is taken to have several words only where a closing quote shows its end.
_CLOSING = r"""(?=["'`](?!\w))"""
_PATH = (
    rf"""(?<=["'`]){_START}{_FOLDERS}{_NAME}{_CLOSING}"""
    rf"""|(?<=["'`])(?<!\w["'`])(?=\w)(?:{_NAME}{_SEPARATOR})+{_NAME}{_CLOSING}"""
    rf"|{_START}{_FOLDERS}(?:{_WORD})?"
    rf"|(?!-[A-Z]/){_FIRST_WORD}(?:(?={_SEPARATOR}{_WORD}){_FOLDERS}(?:{_WORD})?|{_DATA_SUFFIX})"
)
_NOT_PATHS = (r"[\d.]+/[\d./]+", r"(?:tokens|\w?i?B)/s", "and/or", "I/O", "[Nn]/[Aa]")
_URL = re.compile(r"""\b[a-z][a-z0-9+.-]*://[^\s"<>]+""", re.I)
_SECRET_LABEL = "<secret>"
_SECRET_MARKER = "\ue000"  # Stands for a secret while paths, which may contain one, are matched.
_DISTINCT_LENGTH = 8
_PUNCTUATION = ".,;'`)]}"
# These paths are the same on every machine, so they help with a fault and give nobody away.
_SYSTEM_PATH = re.compile(r"/(dev/(kfd|dri)|opt/rocm[\d.-]*|(usr/)?lib(64)?)(/[\w./+-]*)?")
# Code, libraries, and those of a model's files whose names its owner did not choose.
_TECHNICAL_FILE = re.compile(
    r"[\w.+-]+\.(so[\d.]*|dll|exe|py|c|cc|cpp|cu|h|hpp|hip)"
    r"|(adapter_)?model\.(onnx(\.data)?|safetensors)|(embedding|vision|audio|mtp)\.onnx"
    rf"|adapter_config\.json|{'|'.join(map(re.escape, METADATA_FILES))}"
)


class Redactor:
    """Replaces private details in text with labels such as <user>, <secret> and <model>.

    A redacted path keeps its file name if the file is source code, a library or a standard model
    file such as config.json.
    """

    def __init__(
        self,
        model_path: str | None = None,
        other_paths: Iterable[str] = (),
        public_names: Iterable[str] = (),
    ) -> None:
        """Set up redaction of the given paths, and of this machine's names and secrets.

        `model_path` becomes "<model>". `other_paths`, and any text that looks like a path, become a
        label such as "<path>" or "<home>". `public_names` stay visible even if they look like
        paths, as the Hub id "owner/model" does.
        """
        names, people = frozenset(public_names), _name_labels()
        self._secrets = secrets.SecretMasker(os.environ, names.union(people))
        kept = "|".join([*map(re.escape, names), *_NOT_PATHS])
        self._path = re.compile(rf"(?P<kept>(?<![\w./\\-])(?:{kept})(?!\.?[\w/\\@-]))|{_PATH}")
        public = _public_folders()
        self._public_labels = set(public.values())
        labels = dict.fromkeys((*_environment_paths(), *other_paths, str(Path.cwd())), "path")
        labels |= {tempfile.gettempdir(): "temp", str(cache_dir()): "cache"}
        labels |= {os.path.expanduser("~"): "home", **public}  # noqa: PTH111  Path's can raise.
        labels |= {model_path: "model"} if model_path else {}
        self._path_patterns = _compile_path_patterns(labels)
        self._name_patterns = _compile_name_patterns(people)

    def redact_json(self, value: Any) -> Any:
        """Return a copy of a JSON value, with every string in it redacted."""
        if isinstance(value, Mapping):
            # A key that happens to be the user's name must stay, for the file to be readable.
            return {
                self._redact_key(key): _SECRET_LABEL if _is_secret(key, v) else self.redact_json(v)
                for key, v in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.redact_json(each) for each in value]
        return self.redact_text(value) if isinstance(value, str) else value

    def redact_text(self, text: str) -> str:
        text = self._redact_paths_and_secrets(text)
        for pattern, label in self._name_patterns:
            text = pattern.sub(label, text)
        return text

    def _redact_key(self, key: str) -> str:
        return key if key.isidentifier() else self._redact_paths_and_secrets(key)

    def _redact_paths_and_secrets(self, text: str) -> str:
        text = _URL.sub("<url>", text.replace("\0", ""))
        for number, (pattern, _) in enumerate(self._path_patterns):
            text = pattern.sub(f"\0{number}\0", text)
        # A secret may hold a slash, and a path a secret, so neither may cut the other in two.
        text = self._path.sub(self._label_for, self._secrets.mask(text, _SECRET_MARKER))
        return text.replace(_SECRET_MARKER, _SECRET_LABEL)

    def _label_for(self, match: re.Match[str]) -> str:
        """Return the text that replaces a path found by the regex, such as "<path>".

        A file name that reveals nothing is kept, so "/data/ann/libfoo.so" becomes
        "<path>/libfoo.so". A system path, such as "/usr/lib/libc.so", is returned unchanged.
        """
        path = match[0].rstrip(_PUNCTUATION)
        ending = match[0][len(path) :]
        if match["kept"] or _SYSTEM_PATH.fullmatch(path) or _TECHNICAL_FILE.fullmatch(path):
            return match[0]
        known = _KNOWN_FOLDER_MARKER.match(path)
        label = self._path_patterns[int(known[1])][1] if known else "path"
        rest = path[known.end() :] if known else path
        if label in self._public_labels and re.fullmatch(r"[\w./\\+-]*", rest):
            return f"<{label}>{rest}{ending}"
        name = re.split(_SEPARATOR, rest)[-1]
        return f"<{label}>{f'/{name}' if _TECHNICAL_FILE.fullmatch(name) else ''}{ending}"


def make_redactor(
    sources: Sequence[str], private_paths: Sequence[str], model_label: str | None
) -> Redactor:
    """Return a `Redactor` that removes private paths and model names from a report's text.

    `sources` lists the path or Hub id of the main model, and then of any adapter or draft model.
    By default, Hub ids stay visible. If the user chose a name to show instead (`model_label`), they
    are redacted too.
    """
    names = [*sources, *filter(None, map(_adapter_base_model, sources))]
    # "acme/chat" could be a mistyped private path, so it counts as a Hub id only once downloaded.
    public = [model_label] if model_label else [name for name in names if hub.is_downloaded(name)]
    private = [name for name in names if name not in public]
    model_path = sources[0] if sources[0] in private else None
    return Redactor(model_path, [*private_paths, *private], public)


def _adapter_base_model(source: str) -> str | None:
    """Return the base model named in the config of the LoRA adapter at `source`.

    That name is often a private path. Return None if `source` is not an adapter's folder.
    """
    with suppress(ModelError):
        return Section.read(Path(source), CONFIG).get(BASE_MODEL_KEY, str)
    return None


def _is_secret(key: str, value: object) -> bool:
    """Return whether a JSON value is a string whose key suggests a secret, as `api_key` does."""
    return isinstance(value, str) and is_secret_name(key)


def _public_folders() -> dict[str, str]:
    """Map the folders of Python, site-packages and genloop to labels, such as "packages".

    These folders hold public code, so only the folder itself is redacted from a path. A traceback
    can then still show "<packages>/numpy/__init__.py".
    """
    folders = {sysconfig.get_path("stdlib"): "python", sysconfig.get_path("purelib"): "packages"}
    for package in (genloop, genloop_kv, genloop_models):
        folders[str(Path(package.__path__[0]))] = package.__name__
    return folders


def _environment_paths() -> list[str]:
    """Return the absolute paths in environment variables, except system paths such as /usr/lib."""
    parts = (part for value in os.environ.values() for part in value.split(os.pathsep))
    paths = (Path(part) for part in parts if not _SYSTEM_PATH.fullmatch(part))
    # A library's folder is hidden, and not its name.
    hidden = (path.parent if _TECHNICAL_FILE.fullmatch(path.name) else path for path in paths)
    return [str(path) for path in hidden if path.is_absolute()]


def _compile_path_patterns(labels: Mapping[str, str]) -> list[tuple[re.Pattern[str], str]]:
    """Turn `{path: label}` into (regex, label) pairs for redaction, longest path first.

    Each path is matched in three forms: as given, absolute and resolved. Either slash matches.
    """
    spellings = {}
    for path, label in labels.items():
        for spelling in (path, os.path.abspath(path), os.path.realpath(path)):  # noqa: PTH100
            parts = re.split(_SEPARATOR, spelling.rstrip("\\/"))
            if len(parts) > 1:
                spellings[_SEPARATOR.join(map(re.escape, parts))] = label
            elif parts[0]:  # A single word would match far too much, unless it is quoted.
                spellings[rf"""(?<=["']){re.escape(parts[0])}(?=["'])"""] = label
    longest_first = sorted(spellings, key=len, reverse=True)
    return [(re.compile(rf"{_BOUNDARY}{s}(?![\w-])", re.I), spellings[s]) for s in longest_first]


def _name_labels() -> dict[str, str]:
    """Map the current user's names to "<user>", and this machine's host names to "<host>"."""
    users = [os.environ.get(name, "") for name in ("USER", "USERNAME", "LOGNAME", "SUDO_USER")]
    with suppress(OSError, KeyError, ImportError, RuntimeError):  # A container's user has no name.
        users += [Path.home().name, getpass.getuser()]
    host = socket.gethostname()
    return {host: "<host>", host.partition(".")[0]: "<host>"} | dict.fromkeys(users, "<user>")


def _compile_name_patterns(labels: Mapping[str, str]) -> list[tuple[re.Pattern[str], str]]:
    """Return (regex, replacement) pairs that redact user and host names, longest name first.

    `labels` maps each name to its replacement, such as "<user>".
    """
    patterns = []
    for name in sorted(labels, key=len, reverse=True):
        # A short name is also a piece of many words, so it is taken only where it stands alone.
        edges = (r"(?<![^\W_])", r"(?![^\W_])") if len(name) < _DISTINCT_LENGTH else ("", "")
        if len(name) > 1 and not name.isdecimal():
            patterns.append((re.compile(re.escape(name).join(edges), re.I), labels[name]))
    return patterns
