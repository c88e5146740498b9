"""Servers on loopback, and sweeps in the background, for faults to be aimed at."""

import contextlib
import http.client
import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.request
from pathlib import Path

import psutil

from tests.support.helpers import command, until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def answers(port, address="127.0.0.1"):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((address, port)) == 0


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class MlflowServer:
    """`mlflow server`, of this environment or of the one that `python` is in."""

    def __init__(self, folder, *flags, python=sys.executable, **variables):
        self._folder, self.port = folder, free_port()
        self.uri = f"http://127.0.0.1:{self.port}"
        self._words = [python, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(self.port), *flags]
        self._words += ["--workers", "1", "--backend-store-uri", f"sqlite:///{folder}/server.db"]
        self._words += ["--artifacts-destination", f"{folder}/served"]
        self._environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"} | variables
        self._environment["PATH"] = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
        self.start()

    def start(self):
        with (self._folder / "server.log").open("a") as log:
            self._process = psutil.Popen(self._words, env=self._environment, cwd=self._folder, stdout=log, stderr=log)
        until(lambda: answers(self.port) or self._process.poll() is not None)
        assert self._process.poll() is None, (self._folder / "server.log").read_text()
        urllib.request.urlopen(f"{self.uri}/health", timeout=300).close()

    def close(self):
        kill_tree(self._process)


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on to a server, except those for which `rule(path, body)` returns a status and an answer."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Forwarding)
        self.uri, self.target, self.rule = f"http://127.0.0.1:{self.server_port}", port, lambda path, body: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Forwarding(http.server.BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not (answer := self.server.rule(self.path, body)):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                answer = response.status, response.read()
        self.send_response(answer[0])
        self.send_header("Content-Length", str(len(answer[1])))
        self.end_headers()
        self.wfile.write(answer[1])

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    def log_message(self, *_):
        pass


class Postgres:
    """A PostgreSQL server from the machine's packages. It refuses to run as root, so root runs it as `postgres`."""

    PROGRAMS = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)

    def __init__(self):
        self._folder, self._port = tempfile.mkdtemp(), free_port()
        user = {"user": "postgres", "cwd": self._folder} if os.geteuid() == 0 else {}
        if user:
            shutil.chown(self._folder, "postgres")
        initdb = [self.PROGRAMS / "initdb", "--no-sync", "--auth=trust", "--username=team", "-D", self._folder]
        subprocess.run(initdb, check=True, capture_output=True, **user)
        where = ["-D", self._folder, "-k", self._folder, "-h", "127.0.0.1", "-p", str(self._port)]
        self._process = subprocess.Popen([self.PROGRAMS / "postgres", "-F", *where], stderr=subprocess.DEVNULL, **user)
        until(lambda: subprocess.run([self.PROGRAMS / "pg_isready", "-q", *where[-4:]]).returncode == 0)
        self.uri = f"postgresql://team:w0rd@127.0.0.1:{self._port}/postgres"

    def close(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()
        shutil.rmtree(self._folder)


class Running:
    """`raydp WORDS --json`, started now."""

    def __init__(self, *words, wrapper=(), **variables):
        self._out, self._err = (tempfile.NamedTemporaryFile("a+") for _ in range(2))  # noqa: SIM115
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        self.process = subprocess.Popen(
            [*wrapper, *command(*words, "--json")], env=environment, stdout=self._out, stderr=self._err
        )

    @property
    def messages(self):
        self._err.seek(0)
        return self._err.read()

    def until(self, condition):
        until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.messages

    def result(self, status=0):
        assert self.process.wait(600) == status, self.messages
        self._out.seek(0)
        return json.loads(self._out.read() or "null")
