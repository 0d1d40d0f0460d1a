"""Start a temporary PostgreSQL server that listens only on a Unix socket in its own directory."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

UNPRIVILEGED_USER = "nobody"  # PostgreSQL refuses to run as root


def find_binary_directory():
    """Return the directory of the server's programs, which Debian does not put on PATH, or None."""
    if not shutil.which("pg_config"):
        return None
    directory = Path(subprocess.check_output(["pg_config", "--bindir"], text=True).strip())
    return directory if (directory / "initdb").exists() else None


@contextmanager
def connect_to_temporary_server():
    """Yield a connection to a new server. Skip the test if PostgreSQL is not installed."""
    binary_directory = find_binary_directory()
    if binary_directory is None:
        pytest.skip("The PostgreSQL server is not installed")
    user = UNPRIVILEGED_USER if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_program(name, *arguments):
            command = [binary_directory / name, "--pgdata", f"{directory}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=directory, stdout=subprocess.DEVNULL)

        run_program("initdb", "--username=test", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")
        run_program("pg_ctl", "start", "--options", f"-c listen_addresses= -c unix_socket_directories={directory}")
        try:
            with psycopg.connect(host=directory, user="test", dbname="postgres", autocommit=True) as connection:
                yield connection
        finally:
            run_program("pg_ctl", "stop", "--mode=immediate")
