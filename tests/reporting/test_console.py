import pytest
from run_fixtures import create_run

from sparsegan.reporting.console import print_line, print_run_summary, print_training_summary
from sparsegan.runs.run import Run


@pytest.mark.parametrize(("accuracy", "expects_warning"), [(0.55, True), (0.85, False)])
def test_training_summary_warns_of_low_critic_accuracy(accuracy, expects_warning, capsys):
    summary = {"steps": 9, "fault": None, "weights": "w", "detection_without_map": accuracy}
    print_training_summary(summary)
    assert ("--trainer.max_steps" in capsys.readouterr().out) == expects_warning


def test_run_summary_has_key_metrics_warnings_and_gates(capsys):
    run = create_run([1, 2, 4, 8], "run", labels=[0, 0, 1, 1], at=[1, 3], require="errors==0")
    capsys.readouterr()
    print_run_summary(Run("run", {**run.summary, "warnings": ["stored warning"]}))
    output = capsys.readouterr().out
    rows = [line.split("   ")[0].strip() for line in output.splitlines() if line.startswith("  ")]
    assert list(filter(None, rows)) == [
        *("Accuracy", "Clean", "At 1 pixel", "At 3 pixels"),
        *("Metric", "Success rate", "Median pixels", "Median visibility (0-1)"),
    ]
    assert run.summary["converged"] is False
    for expected in ("--attack Audit", "stored warning", "errors==0", "report.html"):
        assert expected in output


def test_markup_and_escape_sequences_are_printed_literally(capsys):
    print_line("[bold]a[/bold]\x1b[2J")
    assert capsys.readouterr().out == "[bold]a[/bold]?[2J\n"
