"""Upgrade the training checkpoints of earlier releases."""

from typing import Any


def upgrade_gan_checkpoint(checkpoint: dict[str, Any], lr: float) -> None:
    """Merge the two manually stepped Adam states of release 0.1 into one, in place.

    Adam is elementwise, so the updates after a resume are the same.
    """
    if len(checkpoint.get("optimizer_states", ())) != 2:
        return
    generator, discriminator = checkpoint["optimizer_states"]
    group, step = generator["param_groups"][0], checkpoint["global_step"]
    offset = len(group["params"])
    state = generator["state"] | {offset + index: x for index, x in discriminator["state"].items()}
    indices = list(range(offset + len(discriminator["param_groups"][0]["params"])))
    groups = [group | {"params": indices, "initial_lr": lr}]
    checkpoint["optimizer_states"] = [{"state": state, "param_groups": groups}]
    checkpoint["lr_schedulers"] = [{"last_epoch": step, "base_lrs": [lr], "lr_lambdas": [None]}]
    loop = checkpoint["loops"]["fit_loop"]
    progress = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]
    progress["step"] = loop["epoch_loop.manual_optimization.optim_step_progress"]
