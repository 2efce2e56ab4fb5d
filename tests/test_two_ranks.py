"""Every module under DDP, in a user's script."""

import json
from pathlib import Path

import model_fixtures
import pandas as pd
import pytest
from helpers import ROOT
from process_fixtures import start_ranks

from sparsegan.utils.weights import hash_weights


def read_logged_metrics(name):
    return pd.read_csv(f"logs/{name}/version_0/metrics.csv")


def test_each_module_on_two_ranks_with_a_csv_logger():
    for process in start_ranks(ROOT / "tests/ddp_script.py"):
        process.wait_for_exit()
    rank_0, rank_1 = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2))
    for kind, metric_name in (("generator", "spread"), ("classifier", "accuracy")):
        assert rank_0[kind]["is_updated"]
        assert rank_0[kind]["weights"] == rank_1[kind]["weights"]
        assert rank_0[kind]["noise_seed"] != rank_1[kind]["noise_seed"]
        counts = read_logged_metrics(kind).count()
        assert (counts[f"loss/{kind}"], counts[f"held_out/{metric_name}"]) == (4, 2)
        assert read_logged_metrics(kind)[f"held_out/{metric_name}"].dropna().iloc[
            -1
        ] == pytest.approx(rank_0[kind]["metrics"][metric_name], rel=1e-3)
    assert (
        rank_0["hardened"] == rank_1["hardened"] != hash_weights(model_fixtures.build_small_cnn())
    )
    monitored_accuracy = read_logged_metrics("harden")["robust_accuracy_at/2"].dropna().iloc[-1]
    assert monitored_accuracy == pytest.approx(rank_0["robust_accuracy_at_2"])
    assert (len(rank_0["pixels"]), len(rank_1["pixels"])) == (4, 3)
    for stage in ("predict", "test"):
        metrics = read_logged_metrics(stage).iloc[-1]
        assert metrics["images"] == metrics["fooled"] == 7
        assert metrics["mean_size"] == pytest.approx(sum(rank_0["pixels"] + rank_1["pixels"]) / 7)
    assert rank_0["image_count_with_empty_rank"] == rank_1["image_count_with_empty_rank"] == 2
