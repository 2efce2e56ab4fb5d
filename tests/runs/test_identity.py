"""When a run can resume, or merge with another."""

import shutil
import tracemalloc
from pathlib import Path

import model_fixtures
import numpy as np
import pytest
import torch
import torchscript
from helpers import (
    DISABLE_WANDB,
    ROOT,
    make_attack_arguments,
    read_records,
    run_command,
    run_expecting_error,
)

import sparsegan
from sparsegan.attacks import GreedyFool
from sparsegan.models import load_model
from sparsegan.runs.identity import fingerprint_model, generate_probes, list_run_differences
from sparsegan.runs.run import Run
from sparsegan.runs.shards import ResultShards

SOURCE = """
import model_fixtures, torch
LIMIT, BOUNDS = 0.97, [0, 1]
def defend(x):
    return x.clamp(1 - LIMIT, LIMIT)
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.scale, self.calls = model_fixtures.build_small_cnn(), 1.0, 0
    def forward(self, x):
        self.calls += 1
        return self.net(defend(x)) * self.scale
def step(model, images, labels):
    return images.round().clamp(*BOUNDS)
"""


def create_unfinished_run(monkeypatch, *arguments):
    """Create a run that has all its shards but no summary, and return its records."""
    with monkeypatch.context() as patch:
        patch.setattr(ResultShards, "remove", lambda _: None)
        run_command(*arguments)
    Path("run/summary.json").unlink()
    return read_records("run")


def test_probes_equal_those_of_stored_runs():
    image = model_fixtures.make_images(1, (3, 9, 14))[0]
    rng, original = np.random.RandomState(0), image.numpy()
    expected = [original]
    for fraction in (0.002, 0.01, 0.05, 0.25) * 2:
        ranks = rng.permutation(9 * 14).reshape(9, 14)
        colors = 255 * rng.randint(2, size=original.shape)
        expected.append(np.where(ranks <= fraction * ranks.size, colors, original))
    expected += [original + size * rng.choice([-1, 1], original.shape) for size in (2, 8, 32)]
    assert np.array_equal(torch.stack(list(generate_probes(image))), np.clip(expected, 0, 255))


def test_probe_memory_is_bounded(monkeypatch):
    image = torch.zeros(3, 300, 300, dtype=torch.uint8)
    model = load_model(model_fixtures.build_small_cnn())
    monkeypatch.setattr("sparsegan.runs.identity.MAX_PROBE_BATCH_VALUES", image.numel())
    tracemalloc.start()
    try:
        fingerprint_model(model, image, lambda images: torch.zeros(len(images), 2))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 12 * image.numel()  # less than all probes at once, as uint8


def test_logits_distinguish_models_without_source(data):
    """The frozen models agree on clean images, and have no weights to compare."""
    net = model_fixtures.build_small_cnn()
    models = net, net, model_fixtures.WrappedModel(net, preprocess=lambda x: x.clamp(0.15, 0.85))
    for name, model in zip("abc", models, strict=True):
        frozen = torchscript.freeze(
            torchscript.trace(model.eval(), model_fixtures.make_images(2) / 255)
        )
        sparsegan.evaluate(frozen.eval(), data, GreedyFool(), limit=2, out=name)
    assert [list_run_differences(Run("a"), Run(name)) for name in "bc"] == [[], ["model"]]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("0.97", "0.85", "other logits"),
        ("0.97", "0.9701", "other model code"),
        ("images.round()", "images.floor()", "other attack code"),
        ("[0, 1]", "[0, 2]", "other attack code"),
    ],
)
def test_run_does_not_resume_after_code_edit(data, old, new, expected, monkeypatch, capsys):
    Path("code_file.py").write_text(SOURCE)
    arguments = ["attack", "--model", "code_file.py:Net", "--attack", "code_file.py:step"]
    arguments += ["--data", data, "--limit", 2, "--out", "run", *DISABLE_WANDB]
    create_unfinished_run(monkeypatch, *arguments)
    Path("code_file.py").write_text(SOURCE.replace(old, new))
    assert expected in run_expecting_error(capsys, *arguments)


def test_run_resumes_after_its_map_has_moved(data, monkeypatch):
    shutil.copy(ROOT / "checkpoints/cifar10.generator.safetensors", "map.safetensors")
    arguments = make_attack_arguments(data, "run", "--limit", 2, "--attack.distortion")
    expected = create_unfinished_run(monkeypatch, *arguments, "map.safetensors")
    Path("map.safetensors").rename("moved.safetensors")
    run_command(*arguments, "moved.safetensors")
    assert read_records("run").equals(expected)


def test_only_corrupt_shards_are_recomputed(data, monkeypatch):
    arguments = make_attack_arguments(data, "run", "--batch_size", 2)
    expected = create_unfinished_run(monkeypatch, *arguments)
    shards = ResultShards(Path("run"))
    paths = [shards.get_path(index) for index in range(6)]
    paths[1].write_bytes(paths[1].read_bytes()[:99])  # truncated
    content = bytearray(paths[2].read_bytes())
    content[content.index(expected["checksum"][5][:4].encode())] ^= 1
    paths[2].write_bytes(content)  # one flipped bit
    paths[3].write_bytes(paths[0].read_bytes())  # the records of other images
    Path("run", expected["file"][8]).unlink()  # a missing PNG of shard 4
    written_indices, write = [], ResultShards.write

    def record_write(self, shard_index, table):
        written_indices.append(shard_index)
        write(self, shard_index, table)

    monkeypatch.setattr(ResultShards, "write", record_write)
    run_command(*arguments)
    assert sorted(written_indices) == [1, 2, 3, 4]
    assert read_records("run").equals(expected)
    run_command("verify", "run")
