"""DataLoader workers under the spawn start method, as on macOS and Windows."""

from pathlib import Path

from torch import nn
from torch.utils.data import DataLoader

from sparsegan.data import ImageSet, workers
from sparsegan.data.user_dataset import read_dataset
from sparsegan.models import ModelOptions, load_model
from sparsegan.utils.usercode import import_object

TRANSFORM_CODE = """
from transform_settings import SIZE

transform = lambda image: image.resize(SIZE)
"""
DATASET_CODE = """
from multiprocessing import context, current_process
from PIL import Image

class StartMethodDataset:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        is_spawned = isinstance(current_process(), context.SpawnProcess)
        return Image.new("L", (8, 8), 100 * is_spawned + index)
"""


def test_spawned_worker_imports_transform_file_and_dataset_file(monkeypatch):
    Path("code").mkdir()
    Path("code/transform_settings.py").write_text("SIZE = 3, 2")
    Path("code/transform.py").write_text(TRANSFORM_CODE)
    Path("code/dataset.py").write_text(DATASET_CODE)
    model = load_model(nn.Flatten(), ModelOptions(transform="code/transform.py:transform"))
    source, _ = read_dataset(import_object("code/dataset.py:StartMethodDataset")())
    monkeypatch.setattr(workers, "_CAN_FORK", False)
    loader = DataLoader(
        ImageSet(source, range(2), model.preprocess),
        batch_size=2,
        worker_init_fn=workers.defer_stop_signals,
        **workers.get_worker_options(1),
    )
    ((_, images, _),) = loader
    assert images.shape == (2, 3, 2, 3)
    assert images[:, 0, 0, 0].tolist() == [100, 101]
