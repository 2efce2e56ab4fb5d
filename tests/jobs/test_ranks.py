"""Ranks as threads that share a store. `make test-slurm` runs them as processes."""

import atexit
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
import torch.distributed as dist
from helpers import read_summary, run_attack
from lightning_fabric.plugins.environments import LightningEnvironment
from lightning_fabric.utilities.distributed import _init_dist_connection

from sparsegan.jobs import ranks as ranks_module
from sparsegan.jobs.ranks import RankError, Ranks
from sparsegan.jobs.signals import Interrupted
from sparsegan.utils.errors import UserError


def run_ranks(*functions, world_size=None, timeout_seconds=60):
    """Call each function as one rank. Return each rank's result or exception."""
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=timeout_seconds))

    def run_rank(rank):
        try:
            with Ranks(dist.PrefixStore("job", store), rank, world_size or len(functions)) as ranks:
                return functions[rank](ranks)
        except (UserError, SystemExit, OSError, RuntimeError) as error:
            return error

    with ThreadPoolExecutor(len(functions)) as executor:
        return list(executor.map(run_rank, range(len(functions)), timeout=60))


def gather_ranks(ranks):
    return ranks.all_gather(ranks.rank)


def make_failing_rank(error):
    def raise_error(_):
        raise error

    return raise_error


def test_values_reach_every_rank():
    def exchange_values(ranks):
        return ranks.run_on_rank_zero(lambda: f"rank {ranks.rank}"), gather_ranks(ranks)

    assert run_ranks(*[exchange_values] * 3) == [("rank 0", [0, 1, 2])] * 3


def test_single_process_needs_no_store(data, monkeypatch):
    monkeypatch.delattr(dist, "HashStore")  # as on Windows
    assert read_summary(run_attack(data, "run", "--limit", 1))["images"] == 1


@pytest.mark.parametrize("failing_rank", [0, 2])
@pytest.mark.parametrize("error", [UserError("invalid"), Interrupted(10, "run"), OSError("full")])
def test_rank_zero_reports_expected_error_of_any_rank(failing_rank, error):
    functions = [gather_ranks] * 3
    functions[failing_rank] = make_failing_rank(error)
    reported_error, *exits = run_ranks(*functions)
    assert str(reported_error) == str(error)
    assert getattr(reported_error, "advice", None) == getattr(error, "advice", None)
    assert [system_exit.code for system_exit in exits] == [0, 0]


def test_unexpected_exception_stops_all_ranks():
    error = RuntimeError("injected bug")
    results = run_ranks(gather_ranks, gather_ranks, make_failing_rank(error))
    assert isinstance(results[0], RankError) and "injected bug" in str(results[0])
    assert (results[1].code, results[2]) == (0, error)


def test_rank_raises_its_error_if_rank_zero_does_not_acknowledge(monkeypatch):
    monkeypatch.setattr(ranks_module, "_SHUTDOWN_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(UserError, match="invalid"), Ranks(dist.HashStore(), 1, 2):
        raise UserError("invalid")


def test_missing_rank_times_out(monkeypatch):
    monkeypatch.setattr(ranks_module, "_SHUTDOWN_TIMEOUT_SECONDS", 0.1)
    (error,) = run_ranks(gather_ranks, world_size=2, timeout_seconds=0.2)
    assert isinstance(error, UserError) and "[1]" in str(error)


def test_progress_resets_timeout():
    def gather_after_delay(ranks):
        for _ in range(100):
            ranks.report_progress()
            time.sleep(0.01)
        return gather_ranks(ranks)

    assert run_ranks(gather_ranks, gather_after_delay, timeout_seconds=0.5) == [[0, 1]] * 2


@pytest.mark.parametrize("error", [None, RuntimeError("injected bug"), UserError("invalid")])
def test_failed_rank_exits_without_destroying_nccl_group(monkeypatch, error):
    exit_handlers = []
    monkeypatch.setattr(ranks_module, "_SHUTDOWN_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(atexit, "register", exit_handlers.append)
    monkeypatch.setattr(atexit, "unregister", exit_handlers.remove)
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: None)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "1")  # the test opens no connection to this port
    _init_dist_connection(LightningEnvironment(), "nccl", 1, 2)
    assert len(exit_handlers) == 1
    with suppress(RuntimeError, UserError), Ranks(dist.HashStore(), 1, 2):
        if error:
            raise error
    assert len(exit_handlers) == (0 if error else 1)
