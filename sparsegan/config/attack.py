"""Settings of `sparsegan attack`."""

from dataclasses import dataclass, field
from typing import Literal

from sparsegan.config.data import Selection
from sparsegan.config.model import ModelOptions, ModelSpec
from sparsegan.config.sizes import parse_sizes
from sparsegan.config.urls import is_model_url
from sparsegan.config.wandb import WandbConfig


@dataclass(kw_only=True)
class AttackSettings(ModelOptions, Selection, ModelSpec):
    """The options of `sparsegan attack` and `sparsegan.evaluate`.

    Args:
        at: The perturbation sizes at which robust accuracy is reported and the search is
            concentrated, such as [1,3,5]. The default depends on the image size.
        require: Exit with status 3 unless this is true, as in "robust_accuracy_at.5>=0.4".
            Repeat the option for several conditions.
        classes: Maps label names to the model's classes: a file that lists them in order or with
            their indices, `sorted` for ImageFolder's order, `imagenet` or `cifar10`.
        label_offset: Added to integer labels: -1 if they start at 1, 1 for a background class.
        annotations: For --criterion: COCO JSON, a directory of YOLO text files or label maps, or
            a CSV of image pairs. Without them, the clean outputs are the reference.
        annotation_orientation: Whether annotations precede (stored) or follow (displayed) an
            image's EXIF rotation.
        targets: A class, `random`, `least-likely`, or a column of the data; by default untargeted.
        mask: An image, or a directory with one per image, that is white at perturbable pixels.
        out: The run directory. An interrupted run in it resumes.
        batch_size: Images attacked and saved together; the default depends on the device.
        workers: Processes that decode images for each device.
        save_images: Write the adversarial PNGs. The perturbations are always stored.
        check_accuracy: Abort if the clean accuracy suggests incorrect labels or preprocessing.
    """

    at: list[int] | int | str | None = None
    require: list[str] | str | None = None
    classes: str | None = None
    label_offset: int | None = None
    annotations: str | None = None
    annotation_orientation: Literal["stored", "displayed"] | None = None
    targets: int | str | None = None
    mask: str | None = None
    out: str | None = None
    batch_size: int | None = None
    workers: int = 0
    save_images: bool = True
    check_accuracy: bool = True
    wandb: WandbConfig = field(default_factory=WandbConfig)

    def __post_init__(self) -> None:
        is_model_url(self.model)  # raises before credentials reach a file or a message
        self.at = None if self.at is None else list(parse_sizes(self.at))
