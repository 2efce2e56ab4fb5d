import numpy as np

from sparsegan.data import ImageSet, Preprocess, open_source
from sparsegan.training.datamodule import TrainingDataModule


def test_epoch_and_held_out_set_partition_the_data():
    np.savez("d.npz", x=np.arange(100, dtype=np.uint8).repeat(64).reshape(100, 8, 8))
    images = ImageSet(open_source("d.npz"), range(100), Preprocess())
    data_module = TrainingDataModule(images, None, batch_size=19, seed=0)
    training_indices = [
        index for step in range(5) for index in data_module.crops[step][0][:, 0, 0, 0].tolist()
    ]
    held_out_indices = {
        index for x, _ in data_module.val_dataloader() for index in x[:, 0, 0, 0].tolist()
    }
    assert len(held_out_indices) == 5
    assert sorted([*training_indices, *held_out_indices]) == list(range(100))
