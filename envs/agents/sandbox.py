"""Running a model's Python in bubblewrap: no network, none of the user's files, and limits."""

import os
import platform
import shutil
import signal
import struct
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress

from shared.errors import require

MEMORY_BYTES, FILE_BYTES, TMP_BYTES = 2**30, 2**20, 2**24  # the output counts as a file
PYTHON, PACKAGES = os.path.realpath(sys.executable), sysconfig.get_path("purelib")
VISIBLE = ["/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache"]
VISIBLE += [f"{sys.base_prefix}/lib", PACKAGES, PYTHON]
ENVIRON = {"PYTHONPATH": PACKAGES, "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
ENVIRON |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

# bubblewrap sets no limits itself, so the interpreter does, before it reads the model's code.
START = f"""
import resource, site, sys
site.setquit()
for name, most in dict(AS={MEMORY_BYTES}, FSIZE={FILE_BYTES}, NOFILE=64, CORE=0).items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
resource.setrlimit(resource.RLIMIT_CPU, (int(sys.argv[1]),) * 2)
try:
    exec(compile(sys.stdin.read(), "<code>", "exec"), dict(__name__="__main__"))
except Exception as error:
    import traceback
    traceback.print_exception(type(error), error, error.__traceback__.tb_next)
"""

# For each processor: its audit id, `clone`, and the system calls that are refused outright.
# Those are unshare, memfd_create and shmget, which get round the memory limit, then the forks.
SYSTEM_CALLS = {
    "x86_64": (0xC000003E, 56, [272, 319, 29, 57, 58]),
    "aarch64": (0xC00000B7, 220, [97, 279, 194]),
}


def one_process_filter() -> bytes:
    """A seccomp program that allows threads but no new process. RLIMIT_NPROC exempts root."""
    architecture, clone, refused = SYSTEM_CALLS[platform.machine()]
    load, if_equal, if_at_least, if_bit, give = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, refuse = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x50001)  # with EPERM
    unknown = (give, 0, 0, 0x50026)  # ENOSYS, at which the C library falls back on `clone`
    program = [(load, 0, 0, 4), (if_equal, 1, 0, architecture), refuse, (load, 0, 0, 0)]
    program += [(if_at_least, 0, 1, 0x40000000), refuse]  # x32's numbers for the same calls
    program += [(if_equal, 0, 1, 435), unknown]  # clone3, whose flags a filter cannot read
    for number in refused:
        program += [(if_equal, 0, 1, number), refuse]
    program += [(if_equal, 0, 3, clone), (load, 0, 0, 16), (if_bit, 1, 0, 0x10000), refuse, allow]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def bubblewrap(filter_descriptor: int) -> list[str]:
    command = [str(shutil.which("bwrap")), "--unshare-all", "--cap-drop", "ALL", "--new-session"]
    command += ["--die-with-parent", "--seccomp", str(filter_descriptor), "--dev", "/dev"]
    command += ["--size", str(TMP_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for path in VISIBLE:
        command += ["--ro-bind-try", path, path]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/"]


def run_python(code: str, seconds: float, sandboxed: bool = True) -> str:
    """What the code prints, errors included. Each call starts a new interpreter."""
    command = [PYTHON, "-S", "-u", "-c", START, str(int(seconds) + 1)]
    with (
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as rules,
        tempfile.TemporaryDirectory() as folder,
    ):
        if sandboxed:
            os.pwrite(rules.fileno(), one_process_filter(), 0)
            command = bubblewrap(rules.fileno()) + command
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=folder,
            env=ENVIRON,
            pass_fds=[rules.fileno()],
            start_new_session=True,
        )
        try:
            process.communicate(code.encode(errors="replace"), timeout=seconds)
            note = f"\nExit status {process.returncode}." if process.returncode else ""
        except subprocess.TimeoutExpired:
            note = f"\nStopped at the time limit of {seconds:g} s."
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        printed = os.pread(output.fileno(), FILE_BYTES, 0)
    note = "\nStopped at the output limit." if len(printed) == FILE_BYTES else note
    return (printed.decode(errors="replace").rstrip() + note).lstrip("\n")


def sandbox_works(optional: bool) -> bool:
    """Tried for real, because many systems have bubblewrap but forbid its namespaces."""
    if sys.platform != "linux" or platform.machine() not in SYSTEM_CALLS:
        fault = f"it needs Linux on {' or '.join(SYSTEM_CALLS)}"
    elif not shutil.which("bwrap"):
        fault = "bwrap is not on the PATH"
    elif (said := run_python("print(6 * 7)", 30)) == "42":
        return True
    else:
        fault = " ".join(said.split())[:300]
    require(
        optional,
        f"There is no working sandbox for the model's code: {fault}.\n"
        "Install bubblewrap and allow user namespaces, or, to run the code with no sandbox, "
        "pass --env-kwargs risk_my_files_and_network=true.",
    )
    return False
