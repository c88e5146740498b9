"""Servers on loopback, and sweeps in the background, for faults to be aimed at."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile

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
    def __init__(self, folder):
        self._folder, self._port = folder, free_port()
        self.uri = f"http://127.0.0.1:{self._port}"
        self.start()

    def start(self):
        store = [
            "--backend-store-uri",
            f"sqlite:///{self._folder}/server.db",
            "--artifacts-destination",
            f"{self._folder}/served",
        ]
        self._process = psutil.Popen(
            [
                sys.executable,
                "-m",
                "mlflow",
                "server",
                "--host",
                "127.0.0.1",
                "--port",
                str(self._port),
                "--workers",
                "1",
                *store,
            ],
            env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
            cwd=self._folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        until(lambda: answers(self._port))

    def close(self):
        kill_tree(self._process)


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
