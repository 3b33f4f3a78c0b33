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
        """Create the output folder, refusing to overwrite files that are not a genloop report.

        `metadata` goes into the report, and holds the model's name and load arguments.
        `make_redactor` builds the `Redactor` that removes private paths and names from the report.
        """
        self.json = OutputFile(folder / "report.json")
        self.markdown = OutputFile(folder / "report.md")
        openings = {self.json.path: _JSON_OPENING, self.markdown.path: page.HEADER_PATTERN}
        for path, opening in openings.items():
            if path.exists() and not (path.is_file() and opening.match(path.read_bytes())):
                raise ArgumentError(f"{path} holds something else. Change -o.")
        folder.mkdir(parents=True, exist_ok=True)
        # Each write builds a new redactor. A name such as "acme/chat" is hidden as a possible
        # private path, until a download shows that it is a public Hub id.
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
