"""Two ssh hosts made of namespaces, which share no home, temporary files or processes, and have no route out."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.helpers import until
from tests.support.servers import answers

ADDRESSES = ("10.83.0.2", "10.83.0.3")
HOME = "/mnt/home"


def run(words):
    subprocess.run(words.split(), check=True)


def make_network(folder):
    """Makes the bridge that the hosts hang on, and a resolver that asks no one."""
    assert os.geteuid() == 0 and "lo" in psutil.net_if_stats(), "needs root"
    isolated = not any(status.isup for name, status in psutil.net_if_stats().items() if name != "lo")
    assert isolated and len(psutil.pids()) < 10, "run this through `make test-cluster` or `make test-slurm`"
    for words in ("link set lo up", "link add lan type bridge", "addr add 10.83.0.1/24 dev lan", "link set lan up"):
        run(f"ip {words}")
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    run(f"mount --bind {folder}/resolv.conf /etc/resolv.conf")


def start_host(name, address, disk, mounts, daemon):
    """Starts a host that has `disk` at /mnt. It runs the commands `mounts`, joins the bridge, and runs `daemon`."""
    boot = f"""
        hostname {name}
        mount --bind {disk} /mnt
        mount --bind /mnt/hosts /etc/hosts
        for place in /dev/shm /run; do mount -t tmpfs none $place; done
        {mounts}
        touch /mnt/ready
        until ip link set eth0 up 2>/dev/null; do sleep 0.05; done
        ip link set lo up
        ip addr add {address}/24 dev eth0
        {daemon}
        exit
    """
    (disk / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")  # as Debian has it
    namespaces = ["--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    host = subprocess.Popen(["unshare", *namespaces, "bash", "-ec", boot], cwd="/")
    until((disk / "ready").exists)
    run(f"ip link add {name} type veth peer name eth0 netns {host.pid}")
    run(f"ip link set {name} master lan up")
    return host


class Lab:
    def __init__(self, folder):
        make_network(folder)
        self.folder, self.key, self._hosts = folder, folder / "key", []
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key], check=True)
        for index, address in enumerate(ADDRESSES):
            self._hosts.append(self._start(f"host{index}", address))

    def _start(self, name, address):
        disk = self.folder / name
        for part in ("home", "tmp"):
            (disk / part).mkdir(parents=True)
        for file in (self.key, self.key.with_suffix(".pub")):
            shutil.copy(file, disk)
        (disk / "home/.bashrc").write_text(f'export PATH="{Path(sys.executable).parent}:$PATH"\n')
        (disk / "home/.profile").write_text(". ~/.bashrc\n")
        (disk / "home/ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        others = [line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")]
        (disk / "passwd").write_text("\n".join([f"root:*:0:0::{HOME}:/bin/bash", *others, ""]))
        options = {
            "HostKey": "/mnt/key",
            "AuthorizedKeysFile": "/mnt/key.pub",
            "StrictModes": "no",
            "PidFile": "none",
            "PasswordAuthentication": "no",
            "SetEnv": "TMPDIR=/mnt/tmp RAY_TMPDIR=/mnt/tmp MLFLOW_DISABLE_TELEMETRY=true RAY_USAGE_STATS_ENABLED=0 "
            "RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/",
        }
        (disk / "sshd").write_text("".join(f"{option} {value}\n" for option, value in options.items()))
        mounts = f"mount -t tmpfs none {self.folder}; mount --bind /mnt/passwd /etc/passwd; mkdir /run/sshd"
        host = start_host(name, address, disk, mounts, "/usr/sbin/sshd -D -f /mnt/sshd -E /mnt/sshd.log")
        until(lambda: answers(22, address))
        return host

    def shells(self):
        """For each host, the words that run a shell command there."""
        options = ("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR")
        return [("ssh", "-i", str(self.key), *(f"-o{each}" for each in options), f"root@{each}") for each in ADDRESSES]

    def shape(self, rate):
        """Limits what each host sends, or lifts the limit. A small burst cannot hide a gradient."""
        limit = f"replace dev eth0 root tbf rate {rate} burst 32kb latency 100ms" if rate else "del dev eth0 root"
        for host in self._hosts:
            run(f"nsenter --target {host.pid} --net tc qdisc {limit}")

    def close(self):
        for host in self._hosts:
            host.kill()
            host.wait()
