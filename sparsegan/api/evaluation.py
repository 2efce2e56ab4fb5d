"""`sparsegan.evaluate`."""

from collections.abc import Mapping
from typing import Any, Unpack

from sparsegan.api.components import (
    build_attack,
    build_criterion,
    build_trainer_options,
    exit_unless_rank_zero,
)
from sparsegan.api.inputs import (
    DataLike,
    ModelLike,
    build_job_settings,
    convert_to_dataset,
    get_model_object,
)
from sparsegan.api.options import AttackKeywords
from sparsegan.api.results import Evaluation, raise_on_failures
from sparsegan.attacks import Attack
from sparsegan.config import AttackSettings
from sparsegan.criteria import Criterion
from sparsegan.jobs.attack import AttackJob
from sparsegan.reporting.dashboard import publish_run
from sparsegan.reporting.pages import write_report
from sparsegan.runs.settings import build_config
from sparsegan.utils.progress import suppress_lightning_messages


def evaluate(
    model: ModelLike,
    data: DataLike,
    attack: Attack | str | Mapping[str, Any] | None = None,
    *,
    criterion: Criterion | str | Mapping[str, Any] | None = None,
    trainer: Mapping[str, Any] | None = None,
    distributed: bool = False,
    **options: Unpack[AttackKeywords],
) -> Evaluation:
    """Attack a model on a dataset and write a run directory, as `sparsegan attack` does.

    Args:
        model: A module or function from float images `(N, C, H, W)` in [0, 1] to scores
            `(N, classes)`, or a spec such as "timm:resnet18.a1_in1k". A module is attacked on its
            own device.
        data: A Dataset or DataLoader of images or (image, label) pairs, a pair `(images, labels)`
            of tensors or arrays, or a spec such as a directory. Images are PIL images, uint8, or
            floats in [0, 1]. A DataLoader's sampler selects the images, but not their order.
        attack: An attack, its name, or a mapping with `class_path` and `init_args`. The default
            is `GreedySwap()`.
        criterion: What counts as a success, in the same forms. The default is
            `Misclassification()`. It determines the outputs that `model` must return.
        trainer: Keyword arguments of Lightning's Trainer.
        distributed: Use all devices and the Slurm allocation, as the command does. Each device
            then runs the calling script, and the ranks other than 0 exit when the job ends.
        **options: The fields of `sparsegan.config.AttackSettings`, such as `limit=100`,
            `at=[1, 3, 5]` or `out="runs/first"`. W&B is disabled unless `wandb` is passed.

    Returns:
        The summary and the per-image results.

    Raises:
        UserError: If an argument is invalid.
        AssertionError: After the run, if a condition in `require` fails. Its `result` attribute
            is the evaluation.
    """
    model_object = get_model_object(model)
    settings = build_job_settings(AttackSettings, options, model=model, data=data)
    dataset, attack = convert_to_dataset(data, settings), build_attack(attack)
    criterion = build_criterion(criterion)
    attack.validate_criterion(criterion)
    trainer_options, stored_trainer = build_trainer_options(trainer, distributed, model_object)
    with suppress_lightning_messages():
        run = AttackJob(
            settings,
            attack,
            build_config(settings, attack, stored_trainer, criterion),
            trainer_options,
            render=write_report,
            publish=publish_run,
            model=model_object,
            dataset=dataset,
            criterion=criterion,
        ).run()
    return raise_on_failures(Evaluation(exit_unless_rank_zero(run)))
