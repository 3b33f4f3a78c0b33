"""Building the kernels' source for the host.

As a program, this is the HIP double's compiler: it reads a source, and prints the build's path.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

COMPILER = shutil.which("g++") if sys.platform == "linux" else None
_HEADER = Path(__file__).with_name("host.h").read_text("utf-8")
_FLAGS = "-std=c++17 -fPIC -fvisibility=hidden -fno-gnu-unique -fno-strict-aliasing -fno-exceptions"
_FLAGS += " -ffp-contract=off -U_FORTIFY_SOURCE -march=native -w"
_FLAGS += " --param ggc-min-heapsize=500000"  # In KiB. It saves g++ from collecting its garbage.
_AFTER_HELPERS = "constexpr int GROUPS"  # The first line that depends on the model.
_HOT_INSTANCES = """
template void tile_mma(Half, const u32 (&)[4], const u32 (&)[2], float (&)[4]);
template void tile_mma(BFloat, const u32 (&)[4], const u32 (&)[2], float (&)[4]);
template float shuffle_xor(float, int);
template int shuffle_xor(int, int);
template u64 shuffle_xor(u64, int);
template float lanes_sum<4>(float);
template float lanes_sum<32>(float);
template float lanes_max<32>(float);
template u64 lanes_max<32>(u64);
template void copy_ahead<16, false>(void*, const void*);
template void copy_ahead<16, true>(void*, const void*);
"""


class BuildError(Exception):
    pass


def _compile(text, suffix, *flags):
    """Return the path of what g++ makes of this text, compiling it only if no process has yet."""
    text = _HEADER + text.replace("  each_word_pair(a, b, ", "  each_word_pair_at_once(a, b, ")
    command = [COMPILER, *_FLAGS.split(), *map(str, flags), "-x", "c++", "-"]
    folder = Path(os.environ.get("GENLOOP_TEST_BUILDS") or os.environ["GENLOOP_CACHE"])
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{hashlib.sha256(repr((command, text)).encode()).hexdigest()[:20]}{suffix}"
    if not path.exists():
        # Another process or thread may be building it too.
        partial = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        command += "-o", partial
        done = subprocess.run(command, input=text, text=True, capture_output=True, check=False)
        if done.returncode:
            raise BuildError(done.stderr[:4000])
        partial.replace(path)
    return path


def _optimised_helpers(source):
    """Return optimised object files, if any, of the inline functions that all kernels share.

    Kernels are built unoptimised, since optimising them would take longer than running them. They
    spend most of their time in these functions, of which the linker keeps the first copy it sees.
    """
    helpers, found, _ = source.partition(_AFTER_HELPERS)
    flags = "-c", "-O3", "-fkeep-inline-functions"
    return [_compile(helpers + _HOT_INSTANCES, ".o", *flags)] if found else []


def build(source):
    """Compile the source, and return the path of a library with `launch_NAME` for each kernel."""
    names = re.findall(r"(?m)^KERNEL (\w+)\(", source)
    launchers = [
        f'extern "C" __global__ size_t launch_{name}(int blocks, int threads, const void* words) '
        f"{{ using namespace {name}_jobs; return host::launch({name}, blocks, threads, words); }}"
        for name in names
    ]
    namespaces = [f"namespace {name}_jobs {{}}" for name in names]
    text = "\n".join([source, *namespaces, *launchers])
    return _compile(text, ".so", "-shared", "-O0", *_optimised_helpers(source))


if __name__ == "__main__":
    given = sys.stdin.read()
    if os.environ.get("HIP_DOUBLE_KERNELS") == "wrong":  # It shows only past the window's edge.
        given = re.sub(r" WINDOW = ([1-9]\d*);", r" WINDOW = \1 - 1;", given)
    sys.stdout.write(str(build(given)))
