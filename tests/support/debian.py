"""Debian's programs that have USDT probes, and what gdb reads from those."""

import contextlib
import re
import shutil
from pathlib import Path

from support.tools import capture, check, need

PYTHON = Path("/usr/bin/python3.11")
POSTGRES = Path("/usr/lib/postgresql/15/bin")
PHP = Path("/usr/bin/php8.2")
JDK = Path("/usr/lib/jvm/java-17-openjdk-amd64")


def by_gdb(directory, formats, *command, setup=(), **options):
    """Return the lines that gdb prints for some probes. `formats` gives each one's format and argument casts."""
    need("gdb")
    script = ["set disable-randomization off", "set breakpoint pending on", *setup]
    for probe, (format, casts) in formats.items():
        values = "".join(f", ({cast})$_probe_arg{n}" for n, cast in enumerate(casts))
        script += [
            f"break -probe-stap {probe}",
            "commands",
            "silent",
            f'printf "@{probe}: {format}\\n"{values}',
            "continue",
            "end",
        ]
    (directory / "script").write_text("\n".join([*script, "run"]))
    out = capture("gdb", "-nx", "-batch", "-x", directory / "script", "--args", *command, **options).stdout
    return re.findall(r"@(\w+:\w+: .*)", out)


@contextlib.contextmanager
def postgres(ordinary):
    """Run PostgreSQL, and yield the postmaster's id. It listens only on a socket in its own directory."""
    need(str(POSTGRES / "pgbench"))
    data, options = ordinary.home / "cluster", ordinary.options
    shutil.rmtree(data, ignore_errors=True)  # an earlier test's
    check(POSTGRES / "initdb", "--no-sync", "-A", "trust", "-D", data, **options)
    settings = f"-F -k {data} -c listen_addresses= -c autovacuum=off -c log_statement=all -c log_line_prefix=%p:"
    check(POSTGRES / "pg_ctl", "-D", data, "-o", settings, "-l", data / "log", "start", **options)
    try:
        check(POSTGRES / "pgbench", "-h", data, "-i", "postgres", **options)
        yield int((data / "postmaster.pid").read_text().split()[0])
    finally:
        check(POSTGRES / "pg_ctl", "-D", data, "-m", "immediate", "stop", **options)
