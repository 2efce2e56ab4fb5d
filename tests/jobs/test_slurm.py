"""The Trainer's topology under the environment variables of sbatch, salloc and srun."""

import os

import pytest
from helpers import SMALL_CNN_SPEC, make_attack_arguments, read_summary, run_command

import sparsegan
from sparsegan.jobs.trainer import make_trainer
from sparsegan.utils.errors import UserError


def describe_job(node_count=1, **variables):
    return {"JOB_ID": 7, "JOB_NAME": "test", "JOB_NUM_NODES": node_count, "PROCID": 0, **variables}


def describe_step(node_count, task_count, tasks_per_node, **variables):
    defaults = {
        "NTASKS": task_count,
        "STEP_NUM_NODES": node_count,
        "STEP_NUM_TASKS": task_count,
        "STEP_TASKS_PER_NODE": tasks_per_node,
        "STEP_ID": 0,
        "STEP_NODELIST": "localhost",
        "NODEID": node_count - 1,
        "LOCALID": 0,
    }
    return describe_job(node_count, **defaults | variables)


@pytest.fixture
def set_slurm_variables(monkeypatch):
    def set_variables(variables):
        prefixed = {f"SLURM_{name}": str(value) for name, value in variables.items()}
        monkeypatch.setattr(os, "environ", {**os.environ, **prefixed})

    monkeypatch.setattr("pytorch_lightning.utilities.rank_zero_only.rank", 0)
    return set_variables


@pytest.mark.parametrize(
    ("variables", "options", "rank", "world_size", "launches_ranks"),
    [
        (describe_job(NTASKS=1), {"devices": 4}, 0, 4, True),
        (describe_job(NTASKS=4, NTASKS_PER_NODE=4), {"devices": 4}, 0, 4, True),
        (describe_job(NTASKS=8), {}, 0, 1, False),
        (describe_job(2, NTASKS=8), {"devices": 2}, 0, 2, True),
        (describe_step(1, 4, "4", PTY_PORT=1), {"devices": 2}, 0, 2, True),
        (describe_step(1, 8, "8", LOCALID=5), {}, 5, 8, False),
        (describe_step(2, 8, "4(x2)", LOCALID=1, JOB_NAME="interactive"), {"devices": "4"}, 5, 8,
         False),
        (describe_step(2, 2, "1(x2)"), {"devices": 4}, 4, 8, True),
    ],
)  # fmt: skip
def test_topology(set_slurm_variables, variables, options, rank, world_size, launches_ranks):
    set_slurm_variables(variables)
    trainer = make_trainer({"accelerator": "cpu", **options})
    assert (trainer.global_rank, trainer.world_size) == (rank, world_size)
    is_external = (
        world_size == 1 or trainer.strategy.cluster_environment.creates_processes_externally
    )
    assert is_external != launches_ranks


@pytest.mark.parametrize(
    ("variables", "options", "expected_hint"),
    [
        (describe_job(2, NTASKS=8), {}, "with srun"),
        (describe_job(2, NTASKS=8), {"num_nodes": 2, "devices": 4}, "with srun"),
        (describe_step(2, 3, "2,1"), {}, "--ntasks-per-node"),
        (describe_step(1, 4, "4"), {"devices": 2}, "Omit --trainer.devices"),
        (describe_step(2, 2, "1(x2)"), {"num_nodes": 3}, "Omit --trainer.num_nodes"),
        (describe_step(1, 99, "99", GPUS_PER_TASK=1), {"accelerator": "cuda"}, "--gpus-per-node"),
    ],
)
def test_invalid_topology_is_rejected(set_slurm_variables, variables, options, expected_hint):
    set_slurm_variables(variables)
    with pytest.raises(UserError, match=expected_hint):
        make_trainer({"accelerator": "cpu", **options})


def test_evaluate_uses_one_process_in_any_allocation(set_slurm_variables, data):
    set_slurm_variables(describe_job(2, NTASKS=8))
    assert sparsegan.evaluate(SMALL_CNN_SPEC, data, limit=2).summary["fooled"] == 2


def test_out_option_overrides_environment_variable(data, monkeypatch):
    monkeypatch.setenv("SPARSEGAN_OUT", "default")
    arguments = make_attack_arguments(data, "explicit", "--limit", 1)
    run_command(*arguments)
    run_command(*arguments, "--limit", 2, "--out", "null")
    assert (read_summary("explicit")["images"], read_summary("default")["images"]) == (1, 2)
