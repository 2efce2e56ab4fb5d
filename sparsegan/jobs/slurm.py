"""Configure a Trainer for the Slurm allocation that it runs in.

`SLURMEnvironment` reads the allocation's variables, which describe the reserved resources. Only
the step's variables describe the tasks that `srun` has started, so those are translated into the
variables of `LightningEnvironment`.
"""

import os
from typing import Any

from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from sparsegan.utils.errors import ConfigError

_MIN_PORT, _PORT_COUNT = 15000, 10000


def configure_slurm_trainer(options: dict[str, Any]) -> dict[str, Any]:
    """Return the Trainer `options` for this allocation, in which `plugins` must be a list.

    They are unchanged outside Slurm, under torchrun, and with a `ClusterEnvironment` plugin.
    """
    has_environment = any(isinstance(plugin, ClusterEnvironment) for plugin in options["plugins"])
    if "SLURM_JOB_ID" not in os.environ or has_environment or TorchElasticEnvironment.detect():
        return options
    options = {**options, "plugins": [*options["plugins"], LightningEnvironment()]}
    # Under `srun --pty bash`, only task 0 runs the shell.
    task_count = 1 if "SLURM_PTY_PORT" in os.environ else _get_integer("SLURM_STEP_NUM_TASKS")
    if task_count > 1:
        return options | _configure_step(options, task_count)
    if "NODE_RANK" not in os.environ:  # set by a manual launch, or by Lightning's launcher
        _validate_single_task(options)
    return options


def _get_integer(variable: str) -> int:
    return int(os.environ.get(variable, 1))


def _validate_single_task(options: dict[str, Any]) -> None:
    has_idle_nodes = (
        "SLURM_STEP_NUM_TASKS" not in os.environ and _get_integer("SLURM_JOB_NUM_NODES") > 1
    )
    if options.get("num_nodes", 1) != 1 or (has_idle_nodes and "devices" not in options):
        raise ConfigError(
            "Expected a task on every node, got one task. Start the command with srun, or set "
            "--trainer.devices without --trainer.num_nodes to use one node."
        )


def _configure_step(options: dict[str, Any], task_count: int) -> dict[str, Any]:
    """Set the rendezvous variables for one task per device or node, and return the topology."""
    node_count = _get_integer("SLURM_STEP_NUM_NODES")
    if "," in (distribution := os.environ["SLURM_STEP_TASKS_PER_NODE"]):
        raise ConfigError(
            f"Expected equally many tasks per node, got {distribution}. Set --ntasks-per-node."
        )
    if options.get("num_nodes", node_count) != node_count:
        raise ConfigError(
            f"Expected num_nodes={node_count}, as started by srun, got {options['num_nodes']}. "
            "Omit --trainer.num_nodes."
        )
    devices = options.get("devices", "auto")
    if (tasks_per_node := task_count // node_count) > 1:
        if devices in ("auto", -1, "-1"):
            devices = tasks_per_node
        if _count_devices(devices) != tasks_per_node:
            raise ConfigError(
                f"Expected {tasks_per_node} devices, one for each task on a node, got {devices}. "
                "Omit --trainer.devices, or set --ntasks-per-node=1."
            )
        os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
    os.environ["NODE_RANK"] = os.environ["SLURM_NODEID"]
    host = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
    # Several steps may run on one node.
    port_offset = 101 * _get_integer("SLURM_JOB_ID") + _get_integer("SLURM_STEP_ID")
    os.environ.setdefault("MASTER_ADDR", host)
    os.environ.setdefault("MASTER_PORT", str(_MIN_PORT + port_offset % _PORT_COUNT))
    return {"num_nodes": node_count, "devices": devices}


def _count_devices(devices: list[int] | str | int) -> int:
    if isinstance(devices, str) and "," in devices:
        return len(devices.strip(",").split(","))
    return len(devices) if isinstance(devices, list) else int(devices)
