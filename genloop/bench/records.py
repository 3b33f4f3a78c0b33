"""Reads and writes benchmark results, as JSON or CSV.

A record holds the results of one configuration at one batch size, prompt length and generation
length.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from genloop.bench.columns import COLUMNS, Row
from genloop_models.errors import ArgumentError, GenloopError, warn
from genloop_models.files import decode_text, write_atomically
from genloop_models.in_use import is_in_use

# Release 0.1.0 wrote no version, and only `config`, `metadata` and `metrics`.
FORMAT_VERSION = 1
CSV_VERSION = 2  # Version 1 had no `Planned Rows`, so it could not show an unfinished sweep.

Record = dict[str, Any]

# If a CSV lacked one of these, a comparison would pass with that figure unchecked.
_NEEDED_COLUMNS = ("Batch Size", "Time to First Token (ms)", "Token Generation Latency (ms)")
_RUN_COLUMNS = ("Arm", "Error", "Format Version", "Planned Rows")
_RECORD_KEYS = {"format_version", "config", "metadata", "metrics", "error", "profile", "processes"}
_SWEEP_PARTS = ("text", "images")  # The parts of a report that hold records.
_PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError, csv.Error)
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r", "'")


def metric_key(column: str) -> str:
    """Convert a CSV column name to its JSON key, as onnxruntime-genai's benchmark_e2e.py does.

    For example, "Wall Clock Time (s)" becomes "wall_clock_time_s".
    """
    return re.sub(r"\W+", "_", column.lower()).strip("_").replace("_gib", "_gb")


def columns_of(record: Record) -> Row:
    """Return a record's metrics under their CSV column names."""
    metrics = record["metrics"]
    return {c: metrics[metric_key(c)] for c in COLUMNS if metric_key(c) in metrics}


def can_overwrite(stem: Path) -> bool:
    """Return whether a benchmark may overwrite `stem`.csv and `stem`.json.

    Each file must either be absent or hold only results that genloop wrote.
    """
    checks = {Path(f"{stem}.csv"): _is_own_csv, Path(f"{stem}.json"): _is_own_json}
    try:
        return all(
            not path.exists() or (path.is_file() and is_own(decode_text(path.read_bytes(), path)))
            for path, is_own in checks.items()
        )
    except (GenloopError, *_PARSE_ERRORS):
        return False


class OutputFile:
    """An output file that is replaced atomically on each write.

    Windows refuses to replace a file that is open in another program, such as a spreadsheet. In
    that case the content goes to a numbered file in the same folder, such as results-2.csv.
    """

    def __init__(self, path: Path) -> None:
        self._requested_path = path
        self.path = path  # Where the latest content is.

    def write(self, content: bytes) -> None:
        last = self.path
        for path in dict.fromkeys([self._requested_path, last]):
            try:
                write_atomically(path, content)
                break
            except OSError as cause:
                if not is_in_use(cause):
                    raise
        else:
            write_atomically(path := self._unused_path(), content)
            warn(f"{last} is open in another program, or is read-only, so results go to {path}.")
        self.path = path
        if last not in (self._requested_path, path):
            with suppress(OSError):  # The superseded file may be open too.
                last.unlink()

    def _unused_path(self) -> Path:
        stem = self._requested_path.stem
        paths = (self._requested_path.with_stem(f"{stem}-{n}") for n in itertools.count(2))
        return next(path for path in paths if not path.exists())


class ResultFiles:
    """The JSON file and the CSV file to which a benchmark writes its records."""

    def __init__(self, stem: Path) -> None:
        self.json, self.csv = OutputFile(Path(f"{stem}.json")), OutputFile(Path(f"{stem}.csv"))

    def write(self, records: Sequence[Record]) -> None:
        self.json.write(json.dumps(records, indent=2).encode())
        self.csv.write(_as_csv(records).encode())


def _as_csv(records: Sequence[Record]) -> str:
    rows = [
        columns_of(record)
        | {
            "Arm": _escape_formula(record["config"]["arm"]),
            "Error": _escape_formula(record["error"] or ""),
            "Format Version": CSV_VERSION,
            "Planned Rows": record["metadata"]["run"]["rows"],
        }
        for record in records
    ]
    writer = csv.DictWriter(text := io.StringIO(newline=""), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def read(path: Path) -> list[Record]:
    """Read the benchmark records from a file.

    The file may be the JSON or CSV output of `genloop bench`, or the JSON output of
    `genloop report`. Older format versions are accepted.
    """
    text = decode_text(path.read_bytes(), path, ArgumentError)
    is_json = text.lstrip().startswith(("[", "{"))
    newest = FORMAT_VERSION if is_json else CSV_VERSION
    try:
        records = _from_json(text) if is_json else _from_csv(text)
        versions = {record.get("format_version") or 0 for record in records}
        is_newer = max(versions) > newest
    except _PARSE_ERRORS as cause:
        why = f": {cause}" if isinstance(cause, json.JSONDecodeError | csv.Error) else ""
        raise ArgumentError(
            f"{path} holds no results of `genloop bench`, or is damaged{why}."
        ) from None
    if is_newer:
        raise ArgumentError(
            f"{path} has format version {max(versions)}, and this genloop reads up to "
            f"{newest}. Upgrade genloop."
        )
    return records


def sweep_failures(path: Path) -> list[str]:
    """Return a message for each failed or unfinished benchmark in a `genloop report` JSON file.

    Such a benchmark may have written no records, so its failure cannot be seen in what `read`
    returns. The file must already have been validated by `read`. A file from `genloop bench` always
    gives [].
    """
    text = decode_text(path.read_bytes(), path, ArgumentError)
    parts = json.loads(text)["parts"] if text.lstrip().startswith("{") else {}
    return [
        f"In {path}, the {name} part has the status {part.get('status')!r}. "
        f"{part.get('reason') or ''}".rstrip()
        for name, part in parts.items()
        if name in _SWEEP_PARTS and part.get("status") not in ("passed", "skipped")
    ]


def _is_own_json(text: str) -> bool:
    """Return whether genloop wrote these JSON results.

    onnxruntime-genai's results look alike, but lack the `runtime` key.
    """
    records = json.loads(text)
    return bool(records) and all(
        record.keys() <= _RECORD_KEYS and {"runtime", "batch_size"} <= record["metrics"].keys()
        for record in records
    )


def _is_own_csv(text: str) -> bool:
    """Return whether genloop wrote this CSV, and the user has added no column to it."""
    header = set(next(csv.reader(io.StringIO(text)), []))
    return {*_NEEDED_COLUMNS, "Runtime"} <= header <= {*COLUMNS, *_RUN_COLUMNS}


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would otherwise run as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_START) else text


def _from_json(text: str) -> list[Record]:
    content = json.loads(text)
    if isinstance(content, dict):
        sweeps = (content["parts"].get(name, {}) for name in _SWEEP_PARTS)
        return [record for part in sweeps for record in part.get("records", ())]
    return list(content)


def _from_csv(text: str) -> list[Record]:
    table = csv.reader(io.StringIO(text), skipinitialspace=True)
    lines = (cells for cells in table if "".join(cells).strip())
    keys = [metric_key(column) for column in next(lines, [])]
    for column in _NEEDED_COLUMNS:
        if metric_key(column) not in keys:
            raise csv.Error(f"its first line, split at commas, has no column {column!r}")
    records = []
    for cells in lines:
        if len(cells) < len(keys):
            raise csv.Error(f"line {table.line_num} has {len(cells)} of {len(keys)} cells")
        row = dict(zip(keys, cells, strict=False))
        metrics = {key: _parse_cell(row[key]) for key in map(metric_key, COLUMNS) if key in row}
        planned = row.get("planned_rows", "").strip()
        records.append(
            {
                "format_version": _parse_cell(row.get("format_version", "")),
                "config": {"arm": row.get("arm", "").removeprefix("'")},
                "metadata": {"run": {"rows": _parse_cell(planned)}} if planned else {},
                "metrics": metrics,
                "error": row.get("error", "").removeprefix("'") or None,
            }
        )
    return records


def _parse_cell(cell: str) -> int | float | str | None:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(cell)
    return cell or None
