"""Writes the two output files of `genloop report`, report.json and report.md.

Both files are rewritten whenever new results arrive.
"""

import json
import re
from collections.abc import Callable
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from genloop.bench.records import OutputFile
from genloop.report import page
from genloop.report.parts import ReportPart
from genloop.report.privacy import Redactor
from genloop_models.errors import ArgumentError

FORMAT = "genloop report"
FORMAT_VERSION = 1
_JSON_OPENING = re.compile(rb'\{\s*"format": "genloop report"')


class ReportFolder:
    """Writes the results of `genloop report` to a folder, with private paths and names removed."""

    def __init__(
        self, folder: Path, make_redactor: Callable[[], Redactor], metadata: dict[str, Any]
    ) -> None:
        """Create the report's folder.

        Raise an error if the folder holds a report.json or report.md that is not a genloop report.

        `metadata` holds the model's name and load arguments, which go into the report.
        `make_redactor` returns a filter that removes private paths and names, so that the report
        can be shared.
        """
        self.json = OutputFile(folder / "report.json")
        self.markdown = OutputFile(folder / "report.md")
        openings = {self.json.path: _JSON_OPENING, self.markdown.path: page.HEADER_PATTERN}
        for path, opening in openings.items():
            if path.exists() and not (path.is_file() and opening.match(path.read_bytes())):
                raise ArgumentError(f"{path} holds something else. Change -o.")
        folder.mkdir(parents=True, exist_ok=True)
        # Called for each write, since a model's name is private until it has been downloaded.
        self._make_redactor = make_redactor
        self._metadata = {"started": datetime.now(UTC).isoformat(timespec="seconds"), **metadata}

    def write(self, parts: dict[str, ReportPart]) -> None:
        content = self._metadata | {
            "passes": all(part.status in ("passed", "skipped") for part in parts.values()),
            "parts": {name: asdict(part) for name, part in parts.items()},
        }
        report = {"format": FORMAT, "format_version": FORMAT_VERSION}
        report |= self._make_redactor().redact_json(content)
        self.json.write(f"{json.dumps(report, indent=2)}\n".encode())
        self.markdown.write(page.render(report).encode(errors="replace"))
