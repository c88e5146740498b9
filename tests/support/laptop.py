"""A user's machine, from which `ray up` and `ray job submit` reach the two hosts."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.helpers import ROOT
from tests.support.lab import ADDRESSES, Lab


class Laptop:
    def __init__(self, folder):
        self.lab = Lab(folder)
        self.file, self.project = folder / "cluster.yaml", folder / "project"
        text = (ROOT / "clusters/ssh.yaml").read_text()
        filled = {
            "HEAD_ADDRESS": ADDRESSES[0],
            "WORKER_ADDRESS": ADDRESSES[1],
            "SSH_USER": "root",
            "SSH_KEY_FILE": self.lab.key,
        }
        self.file.write_text(re.sub("|".join(filled), lambda found: str(filled[found[0]]), text))
        self.project.mkdir()
        # `ray up` hashes all of the checkout, whatever it uploads, and the real environments have many gigabytes.
        generated = shutil.ignore_patterns(".venv*", ".git", ".*_cache", ".hypothesis", "__pycache__")
        self.checkout = shutil.copytree(ROOT, folder / "checkout", ignore=generated)
        for name in (".venv", ".git"):
            (self.checkout / name).mkdir()
        (folder / "user").mkdir()
        self.environment = {
            name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "RAYDP_HOME")
        }
        self.environment |= {"HOME": str(folder / "user"), "RAY_TMPDIR": str(folder), "TMPDIR": str(folder)}
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

    def ray(self, *words, cwd=None, check=True):
        done = subprocess.run(
            ["ray", *map(str, words)],
            cwd=cwd or self.checkout,
            env=self.environment,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert done.returncode == 0 or not check, done.stdout
        return done

    def submit(self, *words, cwd=None, check=True):
        address = ["--address", "http://127.0.0.1:8265"]
        return self.ray(
            "job", "submit", *address, "--working-dir", ".", "--", "raydp", *words, cwd=cwd or self.project, check=check
        )

    def json(self, *words):
        return json.JSONDecoder().raw_decode(
            re.search(r"^\{\n.*", self.submit(*words, "--json").stdout, re.M | re.S)[0]
        )[0]
