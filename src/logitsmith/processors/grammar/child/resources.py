"""A child process's limits on its own time and memory. Passing one ends the process, wherever native code may be."""

import sys

MEMORY_BYTES = 512 * 2**20

if sys.platform == "win32":
    import faulthandler

    import psutil

    STACK_BYTES = 255 * 2**20  # Python on Windows refuses 256 MiB
    _CLOCK_SECONDS_PER_CPU_SECOND = 4  # Windows has no timer on CPU time, and the machine may be busy

    def set_up() -> None:
        """Windows leaves neither zombies nor core files."""

    def wait_for_forks() -> None:
        """Windows has none."""

    def lower_priority() -> None:
        """Here the limits are on the clock, so a process that gave way would pass them."""

    def limit_time(seconds: float) -> None:
        """End the process after this much more CPU time, or never if it is 0."""
        if seconds:
            faulthandler.dump_traceback_later(seconds * _CLOCK_SECONDS_PER_CPU_SECOND, exit=True, file=2)
        else:
            faulthandler.cancel_dump_traceback_later()

    def address_space() -> int:
        return 0

    def limit_address_space(size: int) -> None:
        """Here only the limit on time holds memory down."""

    def peak_bytes() -> int:
        return int(psutil.Process().memory_info().peak_wset)

else:
    import contextlib
    import os
    import resource
    import signal

    STACK_BYTES = 512 * 2**20  # address space: only what is used becomes memory

    def set_up() -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system then reaps this process's forks
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def wait_for_forks() -> None:
        """Orphans would pass to process 1, which in a container may be the host, and stay there as zombies."""
        with contextlib.suppress(ChildProcessError):  # which ends the wait, since they are reaped by the system
            os.wait()

    def lower_priority() -> None:
        """Take a quarter of a core that is contested. With less, a busy host would starve a grammar of its time."""
        os.nice(5)

    def limit_time(seconds: float) -> None:
        """End the process after this much more CPU time, or never if it is 0."""
        signal.setitimer(signal.ITIMER_PROF, seconds)

    def address_space() -> int:
        """In bytes. It is 0 outside Linux, which alone enforces a limit on it."""
        try:
            with open("/proc/self/statm") as sizes:
                return int(sizes.read().split()[0]) * resource.getpagesize()
        except OSError:
            return 0

    def limit_address_space(size: int) -> None:
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (size if hard == resource.RLIM_INFINITY else min(size, hard), hard))

    def peak_bytes() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
