"""A real SLURM, whose two nodes are namespaces. They share the test's folder, and no temporary files or processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.adapters import add_adapter
from tests.support.helpers import ROOT, until
from tests.support.lab import ADDRESSES, make_network, run, start_host

# It needs no cgroups, so it binds tasks to their cores but does not enforce their memory or their GPUs.
CONFIGURATION = """\
ClusterName=lab
SlurmctldHost={host}(10.83.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge/socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/state/pid
SlurmctldLogFile={folder}/state/log
SlurmdSpoolDir=/mnt/spool
SlurmdPidFile=/mnt/pid
SlurmdLogFile=/mnt/log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=3000
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=100
MinJobAge=3600
MailProg=/bin/true
GresTypes=gpu
NodeName=node0 NodeAddr={addresses[0]} CPUs=2 CoresPerSocket=2 RealMemory=8000 Gres=gpu:2
NodeName=node1 NodeAddr={addresses[1]} CPUs=2 CoresPerSocket=2 RealMemory=8000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    """Each node has two cores, an EFA adapter in name, and two GPUs that are only device files."""

    def __init__(self, folder):
        make_network(folder)
        self.folder, self.project = folder, folder / "project"
        for part in ("project", "user", "munge", "state"):
            (folder / part).mkdir()
        host = os.uname().nodename.partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder, addresses=ADDRESSES))
        (folder / "gres.conf").write_text("Name=gpu File=/mnt/gpu[0-1]\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # or slurmd looks for them, and ends
        # As a user would have it, with none of the tests' own settings for Ray.
        self.environment = {name: os.environ[name] for name in ("PYTHONPATH", "OMP_NUM_THREADS") if name in os.environ}
        self.environment |= {"HOME": str(folder / "user"), "SLURM_CONF": str(folder / "slurm.conf")}
        self.environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "RAY_TMPDIR": "/mnt/tmp"}
        os.environ["SLURM_CONF"] = self.environment["SLURM_CONF"]
        run(f"mungekey --create --keyfile {folder}/munge/key")
        files = (f"--{name}={folder}/munge/{name.partition('-')[0]}" for name in ("socket", "key-file", "pid-file"))
        munge = ["munged", "--foreground", "--force", f"--seed-file={folder}/munge/seed", *files]
        self._daemons = [subprocess.Popen(munge, stderr=subprocess.DEVNULL)]
        until((folder / "munge/socket").exists)
        self._daemons.append(subprocess.Popen(["slurmctld", "-D"], stderr=subprocess.DEVNULL))
        self.nodes = [self._start(f"node{index}", address) for index, address in enumerate(ADDRESSES)]
        until(lambda: self.run("sinfo", "-hN", "-o%T").split() == ["idle"] * 2, 120, pause=0.5)

    def _start(self, name, address):
        disk = self.folder / name
        for part in ("tmp", "spool"):
            (disk / part).mkdir(parents=True)
        add_adapter(disk / "class/infiniband", "rdmap0s6", driver="efa", link_layer="Unspecified")
        mounts = "touch /mnt/gpu0 /mnt/gpu1; mount --bind /dev/null /mnt/gpu0; mount --bind /dev/zero /mnt/gpu1"
        mounts += "; mount --bind /mnt/class /sys/class; mount -t tmpfs none /sys/fs/cgroup"
        return start_host(name, address, disk, mounts, "slurmd -D 2>/dev/null")

    def run(self, *words):
        done = subprocess.run(words, cwd=self.project, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def submit(self, *words, flags=()):
        """Submits a sweep as the manual says, and returns the job's id."""
        return self.sbatch(*flags, ROOT / "clusters/slurm.sbatch", *words)

    def sbatch(self, *words):
        return self.run("sbatch", "--parsable", "--nodes", "2", *words).strip()

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self.run("scontrol", "show", "job", job))[1]

    def output(self, job):
        path = self.project / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def status(self, job):
        """Waits for the job to end, and returns its exit status."""
        until(lambda: not self.run("squeue", "-h", "-j", job), pause=0.5)
        return int(self.field(job, "ExitCode").partition(":")[0])

    def processes(self, name):
        everything = (each for node in self.nodes for each in psutil.Process(node.pid).children(recursive=True))
        return [each for each in everything if each.is_running() and each.name().startswith(name)]

    def close(self):
        for process in (*self.nodes, *self._daemons):
            process.kill()
            process.wait()
