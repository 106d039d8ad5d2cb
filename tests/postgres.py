"""Fixtures that start a real PostgreSQL and PgBouncer on loopback.

Without them a test skips, or fails if $ACP_BRIDGE_REQUIRE_POSTGRES is set. Mark it `postgres`.
"""

import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

USER, PASSWORD = "bridge", "pass-for-tests"
# PostgreSQL and PgBouncer refuse to run as root.
_AS_USER = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def program(name):
    debian = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), "/usr/sbin"]
    if found := shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *debian])):
        return os.path.realpath(found)
    reason = f"{name} is not installed. On Debian: apt-get install postgresql pgbouncer"
    if os.environ.get("ACP_BRIDGE_REQUIRE_POSTGRES"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A process that answers PostgreSQL's protocol on `port`."""

    def __init__(self, command, directory, port):
        self.port = port
        self.log = directory / f"{Path(command[0]).name}.log"
        self._command = command
        self._process = None
        self._databases = itertools.count()

    def url(self, database="postgres"):
        return f"postgresql://{USER}:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """Its URL."""
        name = f"test_{next(self._databases)}"
        execute(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        import psycopg

        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command, cwd="/", stdin=subprocess.DEVNULL, stdout=log, stderr=log, **_AS_USER
            )
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):
                return execute(self.url(), "SELECT")
            time.sleep(0.02)
        raise RuntimeError(f"{self._command[0]} did not start:\n{self.log.read_text()}")

    def stop(self):
        """At once and with no checkpoint, as in a crash."""
        if self._process and self._process.poll() is None:
            is_postgres = Path(self._command[0]).name == "postgres"
            self._process.send_signal(signal.SIGQUIT if is_postgres else signal.SIGKILL)
            self._process.wait()

    def cpu_seconds(self):
        """Of all its processes, living and ended."""
        root = psutil.Process(self._process.pid)
        total = sum(root.cpu_times()[:4])
        for process in root.children():
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:2])
        return total

    @contextmanager
    def frozen(self):
        """Connections stay open and nothing answers, as when the network is cut."""
        root = psutil.Process(self._process.pid)
        root.suspend()
        processes = root.children()
        try:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in (*processes, root):
                with suppress(psutil.NoSuchProcess):
                    process.resume()


def execute(url, statement, *values):
    import psycopg

    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def _directory():
    """Not under pytest's own, which only its owner can enter."""
    with tempfile.TemporaryDirectory(prefix="acp-bridge-postgres-") as name:
        if _AS_USER:
            os.chown(name, _AS_USER["user"], _AS_USER["group"])
        yield Path(name)


def _write(path, text):
    path.write_text(text)
    path.chmod(0o644)
    return path


@contextmanager
def _running(server):
    try:
        server.start()
        yield server
    finally:
        server.stop()


@contextmanager
def running_postgres(*settings, fsync=False):
    """Without `fsync` it still loses nothing when stopped, since the machine stays up."""
    binary, port = Path(program("postgres")), _free_port()
    with _directory() as directory:
        data, password = directory / "data", _write(directory / "password", PASSWORD)
        options = ["--auth=scram-sha-256", "--encoding=UTF8", "--no-locale", "--no-sync"]
        initdb = [binary.with_name("initdb"), data, "-U", USER, "--pwfile", password, *options]
        subprocess.run(initdb, cwd="/", check=True, stdout=subprocess.DEVNULL, **_AS_USER)
        usual = [f"--fsync={fsync}", "--unix_socket_directories=", "--shared_buffers=32MB"]
        command = [binary, "-D", data, "-h", "127.0.0.1", "-p", str(port), *usual, *settings]
        with _running(Server(command, directory, port)) as server:
            yield server


@contextmanager
def running_pgbouncer(postgres):
    """In transaction mode."""
    binary, port = program("pgbouncer"), _free_port()
    with _directory() as directory:
        users = _write(directory / "users", f'"{USER}" "{PASSWORD}"\n')
        config = f"""
[databases]
* = host=127.0.0.1 port={postgres.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {users}
pool_mode = transaction
server_login_retry = 0.2
server_idle_timeout = 2
"""
        command = [binary, _write(directory / "pgbouncer.ini", config)]
        with _running(Server(command, directory, port)) as server:
            yield server


@pytest.fixture(scope="session")
def postgres():
    """A test that stops it starts it again."""
    with running_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with running_pgbouncer(postgres) as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """An empty database."""
    yield (url := postgres.new_database())
    execute(postgres.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture
def pgbouncer_url(pgbouncer, postgres_url):
    """The same database, through PgBouncer."""
    return pgbouncer.url(postgres_url.rpartition("/")[2])
