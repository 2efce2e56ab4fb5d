"""Uses of Lightning's private attributes. Each has a fallback for when the attribute is missing."""

import atexit

from lightning_fabric.utilities import distributed as lightning_distributed
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy


def uses_subprocess_launcher(strategy: DDPStrategy) -> bool:
    """Return whether each rank executes the command again, instead of being forked or spawned."""
    return getattr(strategy, "_start_method", "popen") == "popen"


def disable_sigterm_broadcast(trainer: Trainer) -> None:
    """Stop Lightning from broadcasting its SIGTERM flag under DDP, a host sync in every step.

    Call this only after replacing Lightning's handler, which sets that flag.
    """
    vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None


def unregister_process_group_shutdown() -> None:
    """Remove the exit handler in which Lightning calls `destroy_process_group` under NCCL.

    That call blocks while another rank is in a collective, so a failed rank would never exit.
    """
    if handler := getattr(lightning_distributed, "_destroy_dist_connection", None):
        atexit.unregister(handler)
