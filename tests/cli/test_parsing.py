import re
import shlex
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, run_command, run_expecting_error

from sparsegan import attacks
from sparsegan.analysis.detect import DETECTORS
from sparsegan.config.commands import COMMANDS, build_parser, check_usage
from sparsegan.reporting.exports import RENDERERS


def read_printed_config(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        run_command(*arguments, "--print_config")
    return yaml.safe_load(capsys.readouterr().out)


@pytest.mark.parametrize(
    "name", sorted({path.name for path in ROOT.glob("configs/*.yaml")} - {"sweep.yaml"})
)
def test_packaged_configs_parse(name, capsys):
    command = {"gan": "train", "victim": "train", "harden": "harden"}.get(
        name.split("-")[0], "attack"
    )
    config = read_printed_config(capsys, command, "--config", f"configs/{name}")
    file_config = yaml.safe_load((ROOT / "configs" / name).read_text())
    assert file_config.get("trainer", {}).items() <= config["trainer"].items()
    assert config["data"] == file_config.get("data", "samples")


@pytest.mark.parametrize(
    "arguments",
    [
        "--attack.eps 16 --attack.distortion=natural --attack GreedyFool",
        "--attack=ATOA --attack.eps=16 --attack GreedyFool --attack.distortion natural",
        "--config fool.yaml --attack.eps 16 --attack GreedySwap --attack GreedyFool",
        "--config mine.yaml --attack GreedyFool",
        "--attack.eps 16 --config fool.yaml",
    ],
)
def test_selecting_attack_keeps_earlier_options(arguments, capsys):
    options = {"eps": 16, "distortion": "natural", "budget": None, "enough": 3}
    Path("mine.yaml").write_text(
        yaml.safe_dump({"attack": {"class_path": "GreedySwap", "init_args": options}})
    )
    Path("fool.yaml").write_text(
        "attack: {class_path: GreedyFool, init_args: {distortion: natural}}"
    )
    attack_config = read_printed_config(capsys, "attack", *arguments.split())["attack"]
    assert attack_config["class_path"].endswith("GreedyFool")
    expected = {"eps": 16, "distortion": "natural", "budget": None}
    assert expected.items() <= attack_config["init_args"].items()


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("--mean 0.5,0.5,0.5", "[0.485,0.456,0.406]"),
        ("--attack.eps 8/255", "8-bit"),
        ("--attack ATOA --attack.budgt 9", "--attack.budget"),
        ("--budget 100", "--attack.budget"),
        ("--attack.distortion sigma --attack Audit", "--attack.help"),
    ],
)
def test_invalid_option_error_has_hint(arguments, hint, capsys):
    assert hint in run_expecting_error(capsys, "attack", *arguments.split())


def test_sweep_agent_arguments_parse(capsys):
    sweep = yaml.safe_load((ROOT / "configs/sweep.yaml").read_text())
    grid = {name: entry["values"] for name, entry in sorted(sweep["parameters"].items())}
    for values in product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        arguments = [f"--{name}={value}" for name, value in point.items()]
        attack_config = read_printed_config(capsys, *sweep["command"][1:-1], *arguments)["attack"]
        assert attack_config["class_path"].endswith(point["attack"])
        assert attack_config["init_args"]["eps"] == point["attack.eps"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_has_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command(command, "--help")
    text = capsys.readouterr().out
    assert f"\n  sparsegan {command} " in text
    assert "trainer.max_time" not in text
    assert len(text.splitlines()) < 100


def test_help_lists_every_attack(capsys):
    with pytest.raises(SystemExit, match="0"):
        run_command("attack", "--help")
    listed_names = capsys.readouterr().out.partition("attacks:")[2].partition("file.py")[0]
    excluded_names = {"Attack", "External", "Problem", "Result"}
    assert set(listed_names.replace(",", " ").split()[:-1]) == set(attacks.__all__) - excluded_names


@pytest.mark.parametrize(
    ("arguments", "status", "expected_text"),
    [
        ("--help", 0, "attack"),
        ("harden --limit 3 -h", 0, "--pixels"),
        ("attack --budget 100 --trainer.devices 2", 2, "--attack.budget"),
        ("attack --modle x", 2, "Did you mean --model?"),
        ("attack --help", 0, "--detector_layout, "),
        ("attack --help_all", 0, "--detector_layout X"),
        ("grid --help", 0, "--redo_stale"),
        ("verify", 2, "required: run"),
        ("compare a b --format doc", 2, "invalid choice"),
    ],
)
def test_help_and_usage_errors_import_no_torch(arguments, status, expected_text):
    command = [sys.executable, "-X", "importtime", "-m", "sparsegan", *arguments.split()]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == status
    assert expected_text in (process.stderr.splitlines()[-1] if status else process.stdout)
    assert not re.search(r"\| +(torch|numpy)$", process.stderr, re.MULTILINE)


def test_help_lists_every_detector_and_format():
    detect_help = " ".join(build_parser("detect").format_help().split())
    assert ", ".join(DETECTORS) in detect_help
    assert ",".join(RENDERERS) in build_parser("compare").format_help()


def test_internal_error_keeps_traceback(monkeypatch):
    monkeypatch.setattr(attacks.GreedySwap, "__post_init__", lambda self: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        run_command("attack")


def test_compare_imports_no_lightning_and_keeps_stderr_open():
    runs = [str(ROOT / "tests/format-1" / name) for name in ("plain", "targeted")]
    code = (
        "import atexit, sys\n"
        "atexit.register(lambda: print('loaded:', *sys.modules, file=sys.stderr))\n"
        f"from sparsegan.cli.main import main; main({['compare', *runs]!r})"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "targeted" in process.stdout
    modules = set(process.stderr.partition("loaded:")[2].split())
    assert "torch" in modules
    assert not modules & {"pytorch_lightning", "torchmetrics", "torchvision"}


def test_usage_check_accepts_every_command_in_manual():
    pages = (page.read_text().replace("\\\n", "") for page in ROOT.glob("docs/*.md"))
    lines = re.findall(rf"^sparsegan ((?:{'|'.join(COMMANDS)}) .*)", "\n".join(pages), re.MULTILINE)
    extra_lines = [
        "attack --limit=3 --attack.eps 8 --require+ x --wandb.tags [a] --label_offset -1"
    ]
    extra_lines += [
        "attack --attack mine.py:Own --attack.step 3",
        "attack --config c --attack.step 3",
    ]
    assert len(lines) > 10
    for line in lines + extra_lines:
        command, *arguments = shlex.split(line, comments=True)
        check_usage(command, arguments)


@pytest.mark.parametrize("key", ["data", "trainer"])
def test_empty_config_key_is_reported(key, capsys):
    Path("config.yaml").write_text(f"limit:\n{key}:\n")
    assert f"key `{key}` is empty" in run_expecting_error(
        capsys, "attack", "--config", "config.yaml"
    )
