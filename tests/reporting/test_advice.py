import shlex
from pathlib import Path

import pytest
from helpers import run_attack, run_command

from sparsegan.evaluation.summary import DISTORTION_MAP_WARNING
from sparsegan.reporting import verdict
from sparsegan.reporting.advice import list_recommendations
from sparsegan.runs.run import Run


def list_commands(run_directory):
    """Return the arguments of each recommended command."""
    recommendations = list_recommendations(Run(run_directory))
    return [shlex.split(command)[1:] for _, commands in recommendations for command in commands]


def test_recommended_commands_are_valid(data, capsys):
    commands = list_commands(run_attack(data, "my run", "--limit", 8, "--std", "[1.0]"))
    assert {arguments[0] for arguments in commands} == {"attack", "transfer", "harden", "compare"}
    for arguments in commands:
        if arguments[0] in ("attack", "harden"):
            with pytest.raises(SystemExit, match="0"):
                run_command(*arguments, "--print_config")
            assert "std:\n- 1.0" in capsys.readouterr().out
        elif arguments[0] == "transfer":
            run_command(*arguments)


def test_recommended_imperceptible_attack_reports_no_robust_accuracy(data):
    commands = list_commands(run_attack(data, "baseline", "--at", 2, "--limit", 4))
    (arguments,) = [command for command in commands if "--attack.distortion" in command]
    run_command(*arguments, "--out", "run")
    run = Run("run")
    assert run.is_imperceptible and run.tested_sizes[0] == 1
    assert "low amplitude" in verdict.format_headline(run)
    assert DISTORTION_MAP_WARNING in run.summary["warnings"]
    assert (run.summary["robust_accuracy"], run.summary["robust_accuracy_at"]) == (None, {})
    assert "Robust accuracy" not in Path("run/report.html").read_text()
    run_command("verify", "run")
    assert "harden" not in {arguments[0] for arguments in list_commands("run")}
