"""A process that tries inputs under caps on memory and time, and is replaced when one ends it."""

import faulthandler
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

LOADED, REFUSED = "loaded", "refused"
_MOST_BYTES = 512 * 2**20  # of address space, so what is allocated counts even if it is not touched
_MOST_CPU_SECONDS = 10
_MOST_SECONDS = 120  # for waits that take no CPU time, as on a pipe
# Libraries turn a failed allocation into an error like any other. COLMAP's has a cap of its own,
# and libtiff says "out of memory reading of" a field that it finds too long for the file.
_OUT_OF_MEMORY = re.compile(
    r"bad_alloc|unable to allocate|out of memory(?! reading of)|(insufficient|not enough) memory",
    re.I,
)
# Every thread's stack and arena would count toward the cap.
_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1"} | {
    f"{library}_THREADS": "1"
    for library in ("LIGHTKILN_NUM", "OMP_NUM", "OPENBLAS_NUM", "OPENIMAGEIO")
}


class Sandbox:
    def __init__(self):
        self._process = self._log = None

    def attempt(self, reader, path, sound):
        """LOADED, REFUSED or else what went wrong, and the error's message or traceback.

        The sound input is read first, once and without caps, so that imports do not count.
        """
        if self._process is None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            search = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": search},
                text=True,
            )
        print(json.dumps([reader, str(path), str(sound)]), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return tuple(json.loads(answer))
        status = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read()[-3000:].decode(errors="replace")
        self.close()
        return (
            f"ended the process ({signal.strsignal(-status) if status < 0 else status})",
            last_words,
        )

    def close(self):
        if self._process is not None:
            with self._process, self._log:
                self._process.kill()
            self._process = None


@contextmanager
def _capped():
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + _MOST_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
    signal.alarm(_MOST_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def _judge(steps, place):
    """A clean refusal is a ValueError or an OSError that names a file in `place`."""
    try:
        next(steps)
    except (ValueError, OSError) as error:
        if _OUT_OF_MEMORY.search(str(error)) and "COLMAP" not in str(error):
            return "ran out of memory", traceback.format_exc()
        if str(place) not in str(error):
            return "was refused without its name", traceback.format_exc()
        return REFUSED, str(error)
    except Exception as error:
        return f"raised {type(error).__name__}", traceback.format_exc()
    try:
        with suppress(StopIteration):
            next(steps)
    except Exception:
        return "loaded, but could not be used", traceback.format_exc()
    return LOADED, ""


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    for number in signal.SIGPROF, signal.SIGALRM:  # Chained, they end a loop in C as well.
        faulthandler.register(number, all_threads=False, chain=True)
    warnings.simplefilter("ignore")
    from mutation import readers

    warm = set()
    for line in sys.stdin:
        name, *paths = json.loads(line)
        read, (path, sound) = getattr(readers, name), map(Path, paths)
        if sound not in warm:
            before = sound.read_bytes() if sound.is_file() else None
            list(read(sound, sound))
            if before is not None:  # Resuming writes its checkpoint anew.
                sound.write_bytes(before)
            warm.add(sound)
        with _capped():
            verdict = _judge(read(path, sound), path if path.is_dir() else path.parent)
        print(json.dumps(verdict), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
