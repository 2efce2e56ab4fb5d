"""A training step never synchronises with the host, and invalid batches are still reported."""

from contextlib import ExitStack

import pytest
import torch
from helpers import create_silent_trainer
from model_fixtures import build_masked_cnn, build_small_cnn, make_images, make_labelled_images
from pytorch_lightning import Callback
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sparsegan.training import AdversarialTraining, DistortionGAN, ImageClassifier
from sparsegan.utils.errors import DataError


def build_module_with_recalls():
    module = AdversarialTraining(build_small_cnn(), 2, noise_pixels=4)
    module.reference_recalls = torch.full((4,), 0.9)
    return module


MODULE_FACTORIES = {
    "adversarial": lambda: AdversarialTraining(build_small_cnn(), 2, attack_steps=2, shift=1),
    "recall_offsets": build_module_with_recalls,
    "surrogate": lambda: AdversarialTraining(build_masked_cnn(), 2),
    "classifier": lambda: ImageClassifier(width=0.05, size=16, num_classes=4),
    "hiding": lambda: DistortionGAN(8, width=2),
    "hiding_with_victim": lambda: DistortionGAN(8, width=2, victim=build_small_cnn()),
    "paper": lambda: DistortionGAN(8, width=2, objective="paper"),
}


class SyncRecorder(Callback):
    """Records the reads and host-to-device copies of batch 2, from its start to its end."""

    def __init__(self):
        self.calls, self.operation_count, self.stack = [], 0, ExitStack()

    def start_recording(self):
        recorder = self

        class FunctionMode(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                if func.__name__ in {"tolist", "numpy", "cpu", "new_tensor", "tensor"}:
                    recorder.calls.append(func.__name__)
                return func(*args, **(kwargs or {}))

        class DispatchMode(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                name = func.overloadpacket.__name__
                is_masked = name == "index" and any(
                    index is not None and index.dtype == torch.bool for index in args[1]
                )
                if is_masked or name in {"_local_scalar_dense", "nonzero", "equal", "is_nonzero"}:
                    recorder.calls.append(name)
                recorder.operation_count += 1
                return func(*args, **(kwargs or {}))

        self.stack.enter_context(FunctionMode())
        self.stack.enter_context(DispatchMode())

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.stack.close()
        if batch_idx == 2:
            self.start_recording()

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if isinstance(optimizer, torch.optim.Adam):  # reads step counters that are on the host
            self.stack.close()


@pytest.mark.parametrize("name", MODULE_FACTORIES)
def test_training_step_makes_no_host_sync(name):
    images, labels = make_labelled_images(build_small_cnn(), 4)
    recorder = SyncRecorder()
    with recorder.stack:
        trainer = create_silent_trainer(max_epochs=1, callbacks=recorder)
        trainer.fit(MODULE_FACTORIES[name](), iter([(images / 255, labels)] * 4))
    assert recorder.operation_count > 50
    assert recorder.calls == []


@pytest.mark.parametrize("name", ["adversarial", "classifier"])
@pytest.mark.parametrize(
    ("image_scale", "label", "pattern"),
    [
        (1, 4, r"num_classes=4.*\[0, 4\]"),
        (1, -1, r"\[-1, 0\]"),
        (1, 0.5, "integer labels"),
        (9, 0, r"\[0, 1\].*, 7\.\d+\]"),
        (torch.nan, 0, r"\[0, 1\].*nan"),
    ],
)
def test_invalid_later_batch_raises_data_error(name, image_scale, label, pattern):
    images, labels = make_images(4) / 255, torch.zeros(4).long()
    batches = [(images, labels), (images * image_scale, labels + label), (images, labels)]
    with pytest.raises(DataError, match=pattern):
        create_silent_trainer(max_epochs=1).fit(MODULE_FACTORIES[name](), iter(batches))


def test_progress_bar_shows_the_losses():
    trainer = create_silent_trainer(max_epochs=1, enable_progress_bar=True)
    trainer.fit(
        MODULE_FACTORIES["classifier"](), iter([make_labelled_images(build_small_cnn(), 4)] * 2)
    )
    expected = trainer.callback_metrics["loss/classifier"].item()
    assert trainer.progress_bar_metrics["loss/classifier"] == expected
