"""A Slurm cluster of two nodes in one directory. `make test-slurm` isolates its network."""

import os
import re
import secrets
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest
from helpers import ROOT

# The rendezvous uses the first node's name. If listed first, localhost would match every node.
NODE_PORTS = {"second": 6819, "localhost": 6818}
CONFIG_TEMPLATE = """\
ClusterName=private
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/%n.pid
SlurmctldLogFile={directory}/controller.log
SlurmdLogFile={directory}/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
ReturnToService=2
GresTypes=gpu
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""
NODE_TEMPLATE = "NodeName={} NodeAddr=127.0.0.1 Port={} CPUs=64 Gres=gpu:8"
TERMINAL_STATES = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}


def wait_until(predicate, get_message, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while not (value := predicate()):
        assert time.monotonic() < deadline, get_message()
        time.sleep(0.25)
    return value


class Slurm:
    def __init__(self, directory):
        self.directory = directory
        self.variables = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
            "PYTHONPATH": f"{ROOT}:{ROOT}/tests/slurm",
            "SLURM_CONF": str(directory / "slurm.conf"),
        }

    def run_unchecked(self, *arguments, timeout_seconds=180, **variables):
        command, environment = (
            list(map(str, arguments)),
            {**os.environ, **self.variables, **variables},
        )
        return subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT, text=True, timeout=timeout_seconds,
        )  # fmt: skip

    def __call__(self, *arguments, **variables):
        process = self.run_unchecked(*arguments, **variables)
        assert process.returncode == 0, process.stdout
        return process.stdout

    def submit(self, *arguments, **variables):
        return SlurmJob(self, self("sbatch", "--parsable", *arguments, **variables).split()[-1])

    def read_logs(self):
        return "\n".join(path.read_text()[-500:] for path in self.directory.glob("*.log"))


class SlurmJob:
    def __init__(self, slurm, job_id):
        self.slurm, self.job_id = slurm, job_id

    def __getitem__(self, name):
        return re.search(rf"\b{name}=(\S+)", self.slurm("scontrol", "show", "job", self.job_id))[1]

    def read_output(self):
        path = Path(f"slurm-{self.job_id}.out")
        return path.read_text() if path.exists() else ""

    def update(self, *settings):
        self.slurm("scontrol", "update", f"JobId={self.job_id}", *settings)

    def wait_while_running(self, predicate):
        def is_satisfied():
            assert self["JobState"] not in TERMINAL_STATES, self.read_output()
            return predicate()

        wait_until(is_satisfied, self.read_output)

    def wait_for_requeue(self):
        self.wait_while_running(lambda: (self["JobState"], self["Restarts"]) == ("PENDING", "1"))

    def restart_now(self):
        """Skip Slurm's requeue delay of two minutes."""
        time.sleep(2)  # a node rejects a job within a second of terminating it
        self.update("TimeLimit=240", "StartTime=now")

    def wait_for_state(self, state):
        wait_until(lambda: self["JobState"] in TERMINAL_STATES, self.read_output)
        assert self["JobState"] == state, self.read_output()


@contextmanager
def start_private_slurm(directory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run `make test-slurm`."
    slurm, host = Slurm(directory), socket.gethostname().partition(".")[0]
    nodes = "\n".join(NODE_TEMPLATE.format(*node) for node in NODE_PORTS.items())
    (directory / "slurm.conf").write_text(
        CONFIG_TEMPLATE.format(host=host, directory=directory, nodes=nodes)
    )
    # Slurm accepts any files as GPU devices, so the sbatch file runs unmodified.
    for gpu_index in range(8):
        (directory / f"gpu{gpu_index}").touch()
    (directory / "gres.conf").write_text(f"Name=gpu File={directory}/gpu[0-7]\n")
    (directory / "munge.key").touch(0o600)
    (directory / "munge.key").write_bytes(secrets.token_bytes(128))
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munge_options = [f"--{option}={directory}/munge.{suffix}" for option, suffix in files.items()]

    with ExitStack() as resources:

        def start_daemon(*arguments):
            log = resources.enter_context((directory / f"{arguments[0]}-output.log").open("a"))
            environment = {**os.environ, **slurm.variables}
            daemon = subprocess.Popen(arguments, env=environment, stdout=log, stderr=log)
            resources.callback(daemon.wait)
            resources.callback(daemon.kill)

        try:
            start_daemon("munged", "--foreground", "--force", *munge_options)
            wait_until((directory / "munge.socket").exists, lambda: "no munge", 10)
            start_daemon("slurmctld", "-D")
            for name in NODE_PORTS:
                start_daemon("slurmd", "-D", "-N", name)
            get_node_states = partial(
                slurm.run_unchecked, "sinfo", "-ho", "%D %t", timeout_seconds=20
            )
            wait_until(lambda: get_node_states().stdout == "2 idle\n", lambda: "no nodes", 20)
            slurm("srun", "--nodes=2", "true", timeout_seconds=20)
        except (AssertionError, OSError, subprocess.TimeoutExpired) as error:
            pytest.skip(f"Slurm does not run on this machine: {error}\n{slurm.read_logs()}")
        yield slurm
