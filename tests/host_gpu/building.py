"""Building the kernels' source for the host.

As a program, this is the HIP double's compiler: it reads a source, and prints the build's path.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

COMPILER = shutil.which("g++") if sys.platform == "linux" else None
_HEADER = Path(__file__).with_name("host.h").read_text("utf-8")
_FLAGS = "-std=c++17 -O0 -shared -fPIC -fvisibility=hidden -fno-gnu-unique -fno-strict-aliasing"
_FLAGS += " -ffp-contract=off -U_FORTIFY_SOURCE -march=native -w -x c++ -"


class BuildError(Exception):
    pass


def build(source):
    """Compile the source, and return the path of a library with `launch_NAME` for each kernel."""
    names = re.findall(r"(?m)^KERNEL (\w+)\(", source)
    launchers = [
        f'extern "C" __global__ size_t launch_{name}(int blocks, int threads, const void* words) '
        f"{{ using namespace {name}_jobs; return host::launch({name}, blocks, threads, words); }}"
        for name in names
    ]
    namespaces = [f"namespace {name}_jobs {{}}" for name in names]
    text = "\n".join([_HEADER, source, *namespaces, *launchers])
    folder = Path(os.environ.get("GENLOOP_TEST_BUILDS") or os.environ["GENLOOP_CACHE"])
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{hashlib.sha256((_FLAGS + text).encode()).hexdigest()[:20]}.so"
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")  # Another process may be building it too.
        command = [COMPILER, *_FLAGS.split(), "-o", partial]
        done = subprocess.run(command, input=text, text=True, capture_output=True, check=False)
        if done.returncode:
            raise BuildError(done.stderr[:4000])
        partial.replace(path)
    return path


if __name__ == "__main__":
    given = sys.stdin.read()
    if os.environ.get("HIP_DOUBLE_KERNELS") == "wrong":  # It shows only past the window's edge.
        given = re.sub(r" WINDOW = ([1-9]\d*);", r" WINDOW = \1 - 1;", given)
    sys.stdout.write(str(build(given)))
