"""The execution report of an attack job, and the sizes that it passes to the search."""

from contextlib import suppress

import model_fixtures
import pytest
from helpers import read_summary

import sparsegan
from sparsegan.attacks import GreedySwap
from sparsegan.engine.runtime.report import Component, get_active_report
from sparsegan.evaluation.isolation import IsolatingAttackModule
from sparsegan.evaluation.requirements import RequirementError


def run_evaluation(model, data, **options):
    attack = GreedySwap(budget=20)
    return sparsegan.evaluate(model, data, attack, out="run", batch_size=4, **options)


def test_model_inputs_equal_count_of_wrapper(data):
    model = model_fixtures.CountingModel(model_fixtures.build_small_cnn())
    run_summary, results = run_evaluation(model, data)
    execution = read_summary("run")["execution"]
    assert execution == run_summary["execution"]
    assert execution["model_inputs"] == model.forwards > results["forwards"].sum()
    assert execution["precisions"] == ["float32"]


def test_execution_report_accumulates_across_resume(data, monkeypatch):
    model = model_fixtures.CountingModel(model_fixtures.build_small_cnn())
    predict_step = IsolatingAttackModule.predict_step

    def fail_on_third_batch(self, batch, batch_idx=0, dataloader_idx=0):
        if batch_idx == 2:
            raise OSError("injected failure")
        get_active_report().add_fallback(Component.COMPILE, "in the first process")
        return predict_step(self, batch, batch_idx, dataloader_idx)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="injected failure"):
        patch.setattr(IsolatingAttackModule, "predict_step", fail_on_third_batch)
        run_evaluation(model, data)
    count_before_resume = model.forwards
    execution = run_evaluation(model, data).summary["execution"]
    assert execution["model_inputs"] == model.forwards > count_before_resume > 0
    assert {"component": "compile", "cause": "in the first process"} in execution["fallbacks"]


@pytest.mark.parametrize(("at", "expected"), [(None, {1, 7}), ([2], {2, 7})])
def test_required_size_is_passed_to_search(data, at, expected, monkeypatch):
    searched_sizes, search = [], GreedySwap.search

    def record_sizes(self, problem):
        searched_sizes.append(self.at)
        search(self, problem)

    monkeypatch.setattr(GreedySwap, "search", record_sizes)
    with suppress(RequirementError):  # whether the condition holds is not under test
        run_evaluation(
            model_fixtures.build_small_cnn(), data, at=at, require=["robust_accuracy_at.7>=0.5"]
        )
    reported_sizes = tuple(map(int, read_summary("run")["robust_accuracy_at"]))
    assert searched_sizes[0] == reported_sizes
    assert expected <= set(reported_sizes)
