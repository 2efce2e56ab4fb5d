"""The help text and the options of each command.

A new command needs an entry in `COMMANDS`, a function in `api/` and a module in `cli/`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from sparsegan.config.attack import AttackSettings
from sparsegan.config.harden import HardenSettings
from sparsegan.config.model import ModelOptions
from sparsegan.config.parser import Parser
from sparsegan.config.train import TrainSettings
from sparsegan.utils.errors import ConfigError

_ATTACK_HELP = """Attack a model on a dataset, and write a run directory with a report.

examples:
  sparsegan attack --model timm:resnet18.a1_in1k --data photos/ --limit 100
  sparsegan attack --model mine.py:build --data test.csv --attack GreedyFool --attack.eps 10
  sparsegan attack --model yolo.onnx --data val/ --annotations val.json --criterion ObjectVanishing

attacks: ATOA, Audit, CarliniWagner, DeepFool, FGSM, GreedyFool, GreedySwap, IFGSM, JSMA,
  OnePixel, OnePixelScan, PGD0, RandomPixels, SigmaPGD0, SigmaZero, SparseFool, SparsePGD,
  SparseRS, or file.py:function
criteria: EmbeddingDistance, Misclassification, MultiLabelError, ObjectVanishing, RegressionError,
  SegmentationError, or file.py:Class
"""
_TRAIN_HELP = """Train a distortion map (DistortionGAN) or a classifier (ImageClassifier).

examples:
  sparsegan train --config configs/gan-natural.yaml --data photos/ --out runs/map
  sparsegan train --model ImageClassifier --data birds/ --trainer.max_epochs 30
"""
_HARDEN_HELP = """Fine-tune a model against sparse attacks, and evaluate it before and after.

examples:
  sparsegan harden --model mine.py:build --data train/ --pixels 10 --out runs/hard
  sparsegan attack --model mine.py:build --weights runs/hard --data test/
"""
_GRID_HELP = """Run models x attacks x seeds from one config, and export tables and plots.
Repeat the command to resume after an interruption. Options of `sparsegan attack`,
such as --limit or --trainer.devices, apply to every run.

example:
  sparsegan grid grid.yaml --out runs/table --limit 1000

where grid.yaml contains:
  data: cifar10
  at: [1, 3, 5]
  seeds: [0, 1, 2]
  models:
    NIN: cifar10-nin
    Mine: {model: "mine.py:build", weights: best.pt}
  attacks:
    GreedySwap: {budget: 200}
    Sparse-RS: {attack: SparseRS, pixels: [1, 3, 5]}
"""
_VERIFY_HELP = """Reload a run's model, data and saved images, and recompute its stored results.
The exit status is 1 on a mismatch. The output lists what cannot be verified.

example:
  sparsegan verify runs/first
"""
_TRANSFER_HELP = """Measure the fooling rate of a run's adversarial images on other models, or after
JPEG compression, resizing or a custom transform. Each rate is over the images whose transformed
originals are classified correctly. The result is added to the run's directory, report and W&B run.

examples:
  sparsegan transfer runs/first --through jpeg:90 resize:0.5 mine.py:denoise
  sparsegan transfer runs/first --model timm:resnet50.a1_in1k timm:vgg16.tv_in1k
"""
_DETECT_HELP = """Train detectors to distinguish a run's adversarial images from their originals,
and test them on held-out pairs. The result is added to the run's directory, report and W&B run.

example:
  sparsegan detect runs/first --detector cnn spam
"""
_COMPARE_HELP = """Compare runs. Two models under one attack on the same images get a paired test
at each size. Attacks on one model get their per-image minimum and paired differences.

examples:
  sparsegan compare runs/before runs/after --fail_on_fall
  sparsegan compare runs/swap runs/fool --out tables
"""
_COMPONENT_HELP = """\
--{0} NAME selects a class by name or import path [{1}], and --{0}.X sets its options.
--{0}.help NAME lists them.
"""
_TRAINER_HELP = """\
--trainer.X sets an option of Lightning's Trainer, as in --trainer.devices 4.
--print_config lists them, and docs/clusters.md the exceptions."""


def _add_run_options(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="The run directory.")
    parser.add_argument("--data", help="The run's data, if it has moved.")
    parser.add_argument("--device", help="cpu, cuda, cuda:INDEX or mps; by default cuda, else cpu.")


def _add_verify_options(parser: Parser) -> None:
    _add_run_options(parser)
    parser.add_argument("--model", help="The run's model, if it has moved.")
    parser.add_argument("--weights", help="The run's state dict, if it has moved.")
    parser.add_argument("--classes", help="Maps the labels of --data, as in `attack`.")
    parser.add_argument("--transform", help="The run's transform, as file.py:name.")
    parser.add_argument("--annotations", help="The run's annotations, if they have moved.")
    parser.add_argument("--criterion", help="The run's own criterion, as file.py:Class.")


def _add_transfer_options(parser: Parser) -> None:
    _add_run_options(parser)
    repeatable: dict[str, Any] = {"action": "extend", "nargs": "+"}
    parser.add_argument("--model", **repeatable, help="Model specs; by default the run's model.")
    parser.add_argument(
        "--through",
        **repeatable,
        help="jpeg:QUALITY, resize:FACTOR (round trip), or file.py:function on a batch in [0, 1].",
    )
    parser.add_class_arguments(ModelOptions, as_group=False)
    parser.add_argument(
        "--check_accuracy", type=bool, default=True, help="Abort on incorrect preprocessing."
    )


def _add_detect_options(parser: Parser) -> None:
    _add_run_options(parser)
    parser.add_argument(
        "--detector",
        nargs="+",
        help="Any of cnn, deep, srm, srmq1, spam; by default cnn, deep and srmq1. srm is slowest.",
    )
    parser.add_argument("--limit", type=int, default=5000, help="Maximum number of image pairs.")
    parser.add_argument("--steps", type=int, help="Maximum training steps, with early stopping.")
    parser.add_argument("--control", action="store_true", help="Clean against clean: expect 50%%.")
    parser.add_argument("--seed", type=int, default=0, help="Seeds the split and the training.")


def _add_compare_options(parser: Parser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Run directories, baseline first.")
    parser.add_argument(
        "--at",
        type=list[int] | int | str | None,
        help="Perturbation sizes, such as [1,3,5]; by default those that the runs report.",
    )
    parser.add_argument(
        "--fail_on_fall",
        action="store_true",
        help="Exit with status 3 if a later model is significantly less accurate than the first, "
        "overall or on a class, or if the runs cannot detect such a regression.",
    )
    parser.add_argument("--format", choices=["md", "tex", "csv", "html"], help="Output format.")
    parser.add_argument("--out", help="Directory for comparison.md, .tex, .csv and .html.")


def _add_grid_options(parser: Parser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="A YAML file: see docs/grids.md.")
    parser.add_argument("--out", metavar="DIR", help="Directory for the runs, tables and plots.")
    parser.add_argument(
        "--redo_stale",
        action="store_true",
        help="Repeat runs whose settings, weights, code or images changed. The old runs are "
        "moved to DIR/.stale.",
    )


class Command(NamedTuple):
    """A command has either `add_options`, or `settings` with a config file and a Trainer."""

    summary: str
    description: str
    positionals: str = ""
    add_options: Callable[[Parser], None] | None = None
    settings: type | None = None
    components: tuple[str, ...] = ()  # the options that select a class


# `--help` only names these, and `--help_all` describes them.
_SPECIALIZED_OPTIONS = (
    "root", "image_column", "bits", "weights_key", "transform_input", "assume_scores",
    "request_size", "resize_inside", "bgr", "detector_layout", "zero_shot_classes", "prompt",
    "annotation_orientation", "wandb", "wandb.entity", "wandb.name", "wandb.group", "wandb.tags",
)  # fmt: skip
DEFAULT_COMPONENTS = {
    "attack": "GreedySwap",
    "criterion": "Misclassification",
    "model": "DistortionGAN",
}
COMMANDS = {
    "attack": Command(
        "attack a model on a dataset and write a run directory",
        _ATTACK_HELP,
        settings=AttackSettings,
        components=("attack", "criterion"),
    ),
    "train": Command(
        "train a distortion map or a classifier",
        _TRAIN_HELP,
        settings=TrainSettings,
        components=("model",),
    ),
    "harden": Command(
        "fine-tune a model against sparse attacks",
        _HARDEN_HELP,
        settings=HardenSettings,
        components=("attack",),
    ),
    "grid": Command("run models x attacks x seeds", _GRID_HELP, "CONFIG ", _add_grid_options),
    "verify": Command("recompute a run's results", _VERIFY_HELP, "RUN ", _add_verify_options),
    "transfer": Command(
        "measure a run's transfer to other models", _TRANSFER_HELP, "RUN ", _add_transfer_options
    ),
    "detect": Command("measure a run's detectability", _DETECT_HELP, "RUN ", _add_detect_options),
    "compare": Command("compare runs", _COMPARE_HELP, "RUN [RUN ...] ", _add_compare_options),
}


def build_parser(name: str) -> Parser:
    """Return the command's parser, without the component and Trainer options, which need torch."""
    command, program = COMMANDS[name], f"sparsegan {name}"
    usage = f"{program} {command.positionals}[options]"
    parser = Parser(prog=program, usage=usage, description=command.description)
    if command.add_options:
        command.add_options(parser)
    if command.settings:
        parser.add_argument(
            "--config", action="config", help="A YAML file; later options override."
        )
        parser.add_class_arguments(command.settings, as_group=False)
        lines = [_COMPONENT_HELP.format(x, DEFAULT_COMPONENTS[x]) for x in command.components]
        parser.epilog = "".join([*lines, _TRAINER_HELP])
    return parser


def parse_command(name: str, arguments: list[str]) -> dict[str, Any]:
    """Return the keyword arguments for the API function of a command that has `add_options`."""
    parser, overrides = build_parser(name), {}
    if name == "grid":
        arguments, overrides["overrides"] = _split_grid_arguments(arguments)
    parser.validate_option_names(arguments)
    return {**parser.parse_args(arguments).as_dict(), **overrides}


def check_usage(name: str, arguments: list[str]) -> None:
    """Print the help and exit, or raise the usage errors that can be found without torch."""
    command = COMMANDS[name]
    if {"-h", "--help", "--help_all"} & set(arguments):
        parser = build_parser(name)
        if command.settings and "--help_all" not in arguments:
            parser.abbreviate_help(_SPECIALIZED_OPTIONS)
        parser.parse_args(["--help"])
    elif command.settings:
        prefixes = tuple(f"--{prefix}" for prefix in (*command.components, "trainer", "print"))
        build_parser(name).validate_option_names(arguments, prefixes)
    else:
        parse_command(name, arguments)


def _split_grid_arguments(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Separate the options of `grid` from those that it passes to every run."""
    grid_arguments, overrides = list[str](), dict[str, Any]()
    tokens = iter(arguments)
    for token in tokens:
        name, separator, value = token.removeprefix("--").partition("=")
        if not token.startswith("--") or name in ("out", "redo_stale"):
            grid_arguments.append(token)
            continue
        if not separator and not (value := next(tokens, "")):
            raise ConfigError(f"--{name} expects a value, got none.")
        if name in ("require", "require+"):
            overrides.setdefault("require", []).append(value)
        else:
            overrides[name] = None if value == "null" else value
    return grid_arguments, overrides
