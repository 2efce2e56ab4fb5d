import gc
import os
import sys

import pytest
import torch
from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.set_num_threads(1)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
collect_ignore = ["slurm", "gpu"]  # for `make test-slurm` and `make gpu-check`


def pytest_addoption(parser):
    parser.addoption("--real-data", help="the directory with referee.py, victims.py and data/")


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection traverses all objects of torch and Lightning


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "SPARSEGAN_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / ".home"))


@pytest.fixture(scope="session")
def real_data_directory(request):
    if not (option := request.config.getoption("--real-data")):
        pytest.skip("needs --real-data")
    directory = (request.config.invocation_params.dir / option).resolve()
    sys.path.append(str(directory))
    return directory


@pytest.fixture
def data(tmp_path):
    """The path of twelve images that `build_small_cnn` classifies correctly."""
    from helpers import save_npz

    return save_npz(tmp_path / "data.npz", 12)
