import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sparsegan.runs import png_files
from sparsegan.runs.png_files import write_png_files

PATHS = [f"images/{index % 2}/{index}.png" for index in range(5)]


@pytest.fixture(autouse=True)
def use_child_processes(monkeypatch):
    monkeypatch.setattr(png_files, "MIN_PIXELS_PER_PROCESS", 1)


def write_and_compare(channels):
    images = np.random.default_rng(0).integers(256, size=(5, 4, 7, channels), dtype=np.uint8)
    write_png_files(PATHS, images.tobytes(), images.shape[1:], max_processes=2)
    assert np.array_equal([np.atleast_3d(Image.open(path)) for path in PATHS], images)


def test_child_processes_write_every_file(monkeypatch):
    monkeypatch.delattr(png_files, "_write_files")  # only the children have it
    write_and_compare(channels=3)


def test_files_are_written_in_process_if_spawning_fails(monkeypatch):
    monkeypatch.setattr(sys, "executable", str(Path("missing").resolve()))
    write_and_compare(channels=1)


def test_the_error_of_a_child_process_is_raised():
    Path(PATHS[-1]).mkdir(parents=True)
    with pytest.raises(OSError, match=r"4\.png"):
        write_and_compare(channels=3)
