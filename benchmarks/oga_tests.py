"""Run onnxruntime-genai's own Python tests on it, and then on genloop.compat.genai.

    python benchmarks/oga_tests.py path/to/a/checkout/of/onnxruntime-genai [TEST FILES]

Of the tests that it passes itself, each must pass, or raise NotSupportedError. Others are listed,
and make the status 1.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

_FILES = ["test_onnxruntime_genai_api.py", "models/test_decoder_state_input_ids.py"]
# The tests leave the CPU out if any GPU is said to be available.
_PYTEST = """
import sys, pytest, {} as og
sys.modules["onnxruntime_genai"] = og
og.is_cuda_available = og.is_webgpu_available = og.is_openvino_available = lambda: False
sys.exit(pytest.main([*sys.argv[1:], "--continue-on-collection-errors"]))
"""
_MODULES = "onnxruntime_genai", "genloop.compat.genai"


def outcomes(tests: Path, files: list[str], module: str) -> dict[str, str]:
    """For each test: an empty string if it passed, or else the message that says why not."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        flags = [f"--test_models={tests.parent / 'models'}", f"--junitxml={report}"]
        command = [sys.executable, "-c", _PYTEST.format(module), *files, *flags]
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        subprocess.run(command, cwd=tests, env=environment, stdout=subprocess.DEVNULL, check=False)
        cases = ElementTree.parse(report).iter("testcase")
    return {
        f"{case.get('classname')}::{case.get('name')}": "".join(
            problem.get("message") or problem.tag for problem in case
        )
        for case in cases
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("files", nargs="*", default=_FILES, help="relative to test/python")
    arguments = parser.parse_args()
    tests = arguments.checkout.resolve() / "test" / "python"
    theirs, ours = (outcomes(tests, arguments.files, module) for module in _MODULES)
    counts = Counter[str]()
    for name in (name for name, problem in theirs.items() if not problem):
        problem = ours.get(name, "not run")
        kind = "unsupported" if "NotSupportedError" in problem else "fail" if problem else "pass"
        counts[kind] += 1
        print(f"{kind}: {name} {problem[:200]}".replace("\n", " "))
    print(f"Of {counts.total()} that onnxruntime-genai passes: {dict(counts)}")
    raise SystemExit(bool(counts["fail"]) or not counts)


if __name__ == "__main__":
    main()
