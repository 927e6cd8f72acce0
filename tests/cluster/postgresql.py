"""A real PostgreSQL server on loopback, which logs every statement."""

import os
import pwd
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.artifacts import fetch_program
from tests.cluster.servers import build_environment, find_free_port, start_server

DRIVER_COORDINATE = "org.postgresql:postgresql:42.7.15"
USER = "postgres"


@dataclass(frozen=True)
class PostgresServer:
    port: int
    bin_directory: Path
    log_path: Path

    @property
    def jdbc_url(self):
        return f"jdbc:postgresql://127.0.0.1:{self.port}/postgres"

    def run_client(self, program, *arguments):
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-U", USER]
        command = [self.bin_directory / program, *address, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    def execute_sql(self, sql):
        """The rows of the last statement, as one line each with "|" between the values."""
        process = self.run_client("psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", sql)
        assert process.returncode == 0, process.stderr
        return process.stdout.splitlines()


@contextmanager
def start_postgresql():
    """Yield a `PostgresServer` on which `USER` needs no password."""
    bin_directory = fetch_program("postgresql", "postgres").parent
    # The server refuses to run as root, and pytest's directories are closed to other users.
    with tempfile.TemporaryDirectory(prefix="cfspark-postgresql-") as name:
        directory, port, prefix = Path(name), find_free_port(), []
        if os.geteuid() == 0:
            account = pwd.getpwnam("nobody")
            shutil.chown(directory, account.pw_uid, account.pw_gid)
            ids = [f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}"]
            prefix = ["setpriv", *ids, "--clear-groups"]
        data_options = ["-D", directory / "data"]
        initdb_options = ["-U", USER, "--auth=trust", "--no-sync", "--no-locale", "-E", "UTF8"]
        initdb = [*prefix, bin_directory / "initdb", *data_options, *initdb_options]
        subprocess.run(initdb, cwd=directory, check=True, stdout=subprocess.DEVNULL)
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": port,
            "unix_socket_directories": "",
            "log_statement": "all",
            "fsync": "off",
            # The server is killed, and so could not remove shared memory outside its directory.
            "dynamic_shared_memory_type": "mmap",
        }
        options = [f"--{key}={value}" for key, value in settings.items()]
        command = [*prefix, bin_directory / "postgres", *data_options, *options]
        with start_server(command, port, directory, build_environment()):
            server = PostgresServer(port, bin_directory, directory / f"server-{port}.log")
            deadline = time.monotonic() + 60
            while server.run_client("pg_isready").returncode:
                assert time.monotonic() < deadline, server.log_path.read_text()
                time.sleep(0.2)
            yield server
