"""Loading and writing overlap with the attack. Events order the threads, not timings."""

import errno
import sqlite3
import threading
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import read_records
from model_fixtures import WrappedModel, build_small_cnn, make_labelled_images
from PIL import Image
from torch.utils.data import Dataset

import sparsegan
from sparsegan.attacks import GreedyFool
from sparsegan.data import ImageSet, Preprocess, Source
from sparsegan.evaluation import datamodule, writer
from sparsegan.evaluation.batches import load_batches
from sparsegan.evaluation.module import AttackModule
from sparsegan.runs.shards import ResultShards
from sparsegan.utils.errors import RunDirectoryError

TIMEOUT_SECONDS = 60


def run_evaluation(data, output_directory="run", model=None, batch_size=3):
    model = model or build_small_cnn()
    sparsegan.evaluate(model, data, GreedyFool(), batch_size=batch_size, out=output_directory)
    return read_records(output_directory)


def call_before(monkeypatch, owner, name, callback):
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        callback(*args, **kwargs)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)


def call_before_each_attack(monkeypatch, callback):
    """Call `callback(shard_index)` when the attack on a shard starts."""

    def on_start(module, batch, *_):
        callback(batch.shard_index)

    call_before(monkeypatch, AttackModule, "on_predict_batch_start", on_start)


def test_loading_and_writing_overlap_each_attack(data, monkeypatch):
    attack_started, load_started = ([threading.Event() for _ in range(4)] for _ in range(2))

    def on_load(dataset, index, *_):
        load_started[index].set()
        assert index == 0 or attack_started[index - 1].wait(TIMEOUT_SECONDS)

    def on_write(shards, index, table):
        assert index == 3 or attack_started[index + 1].wait(TIMEOUT_SECONDS)

    def on_attack(index):
        assert ResultShards(Path("run")).list_completed() == set(range(index - 1))
        assert index == 3 or load_started[index + 1].wait(TIMEOUT_SECONDS)
        assert not any(event.is_set() for event in load_started[index + 2 :])
        attack_started[index].set()

    call_before(monkeypatch, datamodule.ShardDataset, "load_shard", on_load)
    call_before(monkeypatch, ResultShards, "write", on_write)
    call_before_each_attack(monkeypatch, on_attack)
    assert run_evaluation(data)["index"].tolist() == list(range(12))


def test_model_runs_in_main_thread_and_threads_are_joined(data):
    np.savez("unlabelled.npz", x=np.load(data)["x"])  # so that loading needs predictions
    callers = set()
    model = WrappedModel(
        build_small_cnn(), lambda x: (callers.add(threading.current_thread()), x)[1]
    )
    run_evaluation("unlabelled.npz", model=model)
    assert callers == {threading.main_thread()}
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("sparsegan")]


@pytest.mark.parametrize("failing_shard", [1, 3])
def test_write_error_aborts_run(data, monkeypatch, failing_shard):
    def on_write(shards, index, table):
        if index == failing_shard:
            raise OSError(errno.ENOSPC, "No space left on device")

    call_before(monkeypatch, ResultShards, "write", on_write)
    with pytest.raises(RunDirectoryError, match=r"^Cannot write to run: .*No space left"):
        run_evaluation(data)
    assert ResultShards(Path("run")).list_completed() == set(range(failing_shard))
    assert not Path("run/summary.json").exists()


def test_shard_is_not_recorded_without_its_images(data, monkeypatch):
    call_before_each_attack(monkeypatch, lambda _: Path("run/images").touch())
    with pytest.raises(RunDirectoryError, match="Cannot write to run"):
        run_evaluation(data)
    assert ResultShards(Path("run")).list_completed() == set()


def test_interrupt_waits_for_pending_write(data, monkeypatch):
    close_event = threading.Event()

    def stop_in_second_shard(index):
        if index == 1:
            raise SystemExit(143)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        call_before(patch, ResultShards, "write", lambda *_: close_event.wait(TIMEOUT_SECONDS))
        call_before(patch, writer.RunWriter, "close", lambda _: close_event.set())
        call_before_each_attack(patch, stop_in_second_shard)
        run_evaluation(data)
    assert close_event.is_set() and ResultShards(Path("run")).list_completed() == {0}
    pd.testing.assert_frame_equal(run_evaluation(data), run_evaluation(data, "uninterrupted"))


def test_only_main_thread_uses_accelerator(data, monkeypatch):
    expected, in_main_thread = run_evaluation(data, "expected", batch_size=6), []

    def run_out_of_memory_once(*_):
        in_main_thread.append(threading.current_thread() is threading.main_thread())
        if len(in_main_thread) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(writer, "_is_on_accelerator", lambda _: True)
    call_before(monkeypatch, writer, "measure_successes", run_out_of_memory_once)
    pd.testing.assert_frame_equal(run_evaluation(data, batch_size=6), expected)
    assert in_main_thread == [True, True, False]  # the second shard falls back to the CPU


def test_load_thread_bound_dataset():
    images, labels = make_labelled_images(build_small_cnn(), 6)
    connection = sqlite3.connect(":memory:")

    class SqliteDataset(Dataset):
        def __len__(self):
            return len(images)

        def __getitem__(self, index):
            connection.execute("SELECT 1")  # raises in any other thread
            return images[index], labels[index]

    assert run_evaluation(SqliteDataset())["status"].tolist() == ["fooled"] * 6
    connection.close()


def make_image_set(preprocess):
    """Return arrays, files and encoded bytes of several shapes. Item 5 is unreadable."""
    generator, items = np.random.default_rng(0), []
    for index in range(80):
        array = generator.integers(256, size=(8, 8 + index % 2, 3), dtype=np.uint8)
        Image.fromarray(array).save(path := Path(f"{index}.png"))
        choices = [path, path.read_bytes(), array, array[..., :1], path]
        items.append(choices[index % 5] if index < 20 else path)
    items[5] = b"not an image"
    return ImageSet(Source(list(map(str, range(80))), items), range(80), preprocess)


@pytest.mark.parametrize(
    "preprocess", [Preprocess(), Preprocess((8, 8), channels=3), Preprocess(channels=1)]
)
def test_parallel_decoding_equals_reading_each_image(preprocess):
    images = make_image_set(preprocess)
    unreadable, *batches = load_batches(images, range(80), thread_count=2)
    assert unreadable.indices == [5] and unreadable.error
    assert sorted(index for batch in batches for index in batch.indices) == [
        index for index in range(80) if index != 5
    ]
    for batch in batches:
        assert batch.images.equal(torch.stack([images[index][1] for index in batch.indices]))


def test_transform_runs_in_calling_thread_and_loading_is_cancellable():
    callers, cancel_event = [], threading.Event()

    def transform(image):
        callers.append(threading.current_thread())
        if len(callers) == 30:
            cancel_event.set()
        return torch.zeros(3, 4, 4, dtype=torch.uint8)

    with pytest.raises(CancelledError):
        load_batches(
            make_image_set(Preprocess(transform=transform)), range(80), None, 4, cancel_event
        )
    assert callers == [threading.current_thread()] * 30
