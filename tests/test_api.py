import pickle
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL_CNN_SPEC, read_records, run_attack, run_command
from model_fixtures import build_perturbed_cnn, build_small_cnn, make_labelled_images
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

import sparsegan
from sparsegan import config
from sparsegan.api import options
from sparsegan.api.components import build_attack, build_trainer_options
from sparsegan.api.inputs import convert_to_dataset
from sparsegan.attacks import GreedyFool, GreedySwap
from sparsegan.config.parser import build_settings
from sparsegan.training import ImageClassifier
from sparsegan.utils.errors import ConfigError, DataError, UserError

IMAGES, LABELS = make_labelled_images(build_small_cnn(), 12)
DATASET = TensorDataset(IMAGES / 255, LABELS)


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("api") / "<b>run"
    model = build_small_cnn().train()
    result = sparsegan.evaluate(model, DATASET, GreedySwap(budget=40), limit=10, out=directory)
    assert model.training
    return result


def test_evaluate_matches_command(evaluation, data):
    summary, table = evaluation
    assert summary is evaluation.summary and table is evaluation.results
    assert table["pixels"].tolist() == read_records(run_attack(data))["pixels"].tolist()[:10]
    assert evaluation.plot().axes[0].lines[0].get_ydata()[-1] == summary["success_rate"]
    run_command("verify", summary["folder"], "--model", SMALL_CNN_SPEC, "--data", data)


def test_attack_result_displays_as_png():
    result = GreedyFool()(build_small_cnn(), IMAGES[:2], LABELS[:2])
    assert result.plot(2)._repr_png_().startswith(b"\x89PNG")


def test_evaluation_has_short_repr_and_escaped_html(evaluation):
    assert len(repr(evaluation)) < 400
    html = evaluation._repr_html_()
    assert "&lt;b&gt;run" in html and "<b>" not in html
    assert "<table" in html and 'src="data:image/' in html


def test_evaluation_is_restored_by_load_run_and_pickle(evaluation):
    for restored in (
        sparsegan.load_run(evaluation.directory),
        pickle.loads(pickle.dumps(evaluation)),
    ):
        assert restored.summary["robust_accuracy_at"] == evaluation.summary["robust_accuracy_at"]
        assert restored.results.equals(evaluation.results)
        assert repr(restored) == repr(evaluation)


def test_verify_and_transfer_accept_python_objects(evaluation):
    assert sparsegan.verify(evaluation, model=build_small_cnn(), data=(IMAGES, LABELS))
    failed = sparsegan.verify(evaluation.directory, model=build_perturbed_cnn(), data=DATASET)
    assert not failed and failed.mismatches
    transfer = sparsegan.transfer(evaluation, build_small_cnn(), data=DataLoader(DATASET))
    assert [result["fooling_rate"] for result in transfer.results] == [1]
    assert "<table" in transfer._repr_html_()


def test_failed_requirement_carries_result_that_compare_accepts(evaluation):
    with pytest.raises(AssertionError) as raised:
        sparsegan.evaluate(
            build_small_cnn(), (IMAGES, LABELS), "greedy-fool", limit=10, require="fooled<1"
        )
    other = raised.value.result
    assert (other.summary["attack"], len(other.failures)) == ("GreedyFool", 1)
    comparison = sparsegan.compare(evaluation, other.directory, at=(1, 3))
    assert len(comparison.table) >= 2 and len(repr(comparison)) < 400
    assert "<b>" not in comparison._repr_html_()
    with pytest.raises(UserError, match="GreedyFool"):  # the gate needs the same attack
        sparsegan.compare([evaluation, other], fail_on_fall=True)


def test_harden_trains_copy_of_module():
    model = build_small_cnn()
    original = {name: value.clone() for name, value in model.state_dict().items()}
    result = sparsegan.harden(
        model,
        DataLoader(DATASET, 4, shuffle=True),
        GreedySwap(budget=10),
        trainer={"max_steps": 2},
        pixels=1,
        batch_size=4,
        check_budget=10,
    )
    assert result.summary["steps"] == 2 and result.weights.is_file()
    assert all(value.equal(original[name]) for name, value in model.state_dict().items())
    result.directory.rename("moved")
    restored = sparsegan.load_run("moved")
    assert restored.weights == Path("moved", result.weights.name)
    assert 'src="data:image/' in restored._repr_html_()


def test_train_accepts_module_and_arrays():
    data = IMAGES.permute(0, 2, 3, 1).numpy(), LABELS.tolist()
    module = ImageClassifier(width=0.05, size=12)
    result = sparsegan.train(module, data, trainer={"max_steps": 2}, batch_size=2)
    restored = sparsegan.load_run(result.directory)
    assert restored.summary == result.summary and restored.weights.is_file()
    assert "<table" in restored._repr_html_()


class StreamingDataset(IterableDataset):
    def __iter__(self):
        return iter(DATASET)


def invert_and_collate(samples):
    return default_collate([(1 - image, label) for image, label in samples])


@pytest.mark.parametrize(
    ("data", "indices"),
    [
        ((IMAGES / 255, LABELS), range(12)),
        ([(IMAGES / 255).numpy(), LABELS.tolist()], range(12)),
        (DataLoader(DATASET, 5, shuffle=True, drop_last=True), range(12)),
        (DataLoader(DATASET, 2, sampler=[7, 2, 5]), [2, 5, 7]),
        (DataLoader(DATASET, None), range(12)),
        (
            DataLoader(TensorDataset(1 - IMAGES / 255, LABELS), 5, collate_fn=invert_and_collate),
            range(12),
        ),
        (DataLoader(StreamingDataset(), 4), range(6)),
        (StreamingDataset(), range(6)),
    ],
)
def test_data_is_converted_to_dataset(data, indices):
    dataset = convert_to_dataset(data, config.Selection(limit=5, skip=1))
    assert len(dataset) == len(indices)
    for position, index in enumerate(indices):
        image, label = dataset[position]
        assert np.allclose(image, IMAGES[index] / 255, atol=1e-6) and label == LABELS[index]


@pytest.mark.parametrize(
    ("arguments", "error_type", "fragment"),
    [
        ({"model": 3}, ConfigError, "model"),
        ({"data": 3}, DataError, "int"),
        ({"data": (IMAGES, LABELS[:5])}, DataError, "got 5"),
        ({"data": StreamingDataset()}, DataError, "limit"),
        ({"data": TensorDataset(IMAGES / 50 - 2, LABELS)}, UserError, "mean="),
        ({"attack": "Greedy"}, ConfigError, "GreedyFool"),
        ({"attack": GreedyFool}, ConfigError, "GreedyFool"),
        ({"attack": {"class_path": "PGD0", "init_args": {"eps": 0}}}, UserError, "eps"),
        ({"limt": 3}, ConfigError, "limit"),
        ({"limit": 2.5}, ConfigError, "2.5"),
        ({"mask": IMAGES}, ConfigError, "mask"),
        ({"wandb": {"mode": "off"}}, ConfigError, "wandb.mode"),
        ({"trainer": {"device": 1}}, ConfigError, "trainer.devices"),
    ],
)
def test_invalid_argument_raises_short_error(arguments, error_type, fragment):
    with pytest.raises(error_type, match=fragment) as raised:
        sparsegan.evaluate(**{"model": build_small_cnn(), "data": DATASET, **arguments})
    assert len(str(raised.value)) < 300
    assert not Path("runs").exists()


def test_options_accept_paths_tuples_and_arrays():
    transform = torch.nn.Identity()
    values = {"out": Path("1e3"), "at": range(1, 3), "mean": torch.ones(1), "limit": np.int64(3)}
    settings = build_settings(config.AttackSettings, {**values, "transform": transform})
    assert settings == config.AttackSettings(
        out="1e3", at=[1, 2], mean=[1.0], limit=3, transform=transform
    )


def test_components_are_built_from_plain_values():
    assert build_attack({"class_path": "pgd0", "init_args": {"pixels": 3}}).pixels == 3
    timer = {"class_path": "pytorch_lightning.callbacks.Timer"}
    plugin = object()
    values = {"max_steps": "3", "callbacks": [timer], "plugins": [plugin]}
    trainer, stored = build_trainer_options(values, distributed=True)
    assert (trainer["max_steps"], trainer["plugins"]) == (3, [plugin])
    assert type(trainer["callbacks"][0]).__name__ == "Timer"
    assert stored.keys() == {"max_steps", "callbacks"}


@pytest.mark.parametrize(
    ("keywords", "settings_class"),
    [
        (options.AttackKeywords, config.AttackSettings),
        (options.HardenKeywords, config.HardenSettings),
        (options.TrainKeywords, config.TrainSettings),
        (options.ModelKeywords, config.ModelOptions),
    ],
)
def test_keywords_match_settings(keywords, settings_class):
    expected = {entry.name for entry in fields(settings_class)} - {"model", "data"}
    assert keywords.__optional_keys__ == expected


def test_exports_are_listed_and_lazy():
    assert all(getattr(sparsegan, name).__name__ == name for name in sparsegan.__all__)
    code = "import sparsegan, sys; assert 'harden' in dir(sparsegan) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.skipif(sys.platform != "linux", reason="requires forked workers")
def test_workers_read_unpicklable_dataset():
    class LocalDataset(TensorDataset):
        pass

    dataset = LocalDataset(*DATASET[:4])
    evaluation = sparsegan.evaluate(build_small_cnn(), dataset, GreedyFool(), workers=1)
    assert evaluation.results["status"].tolist() == ["fooled"] * 4


def test_batch_is_split_after_out_of_memory_error():
    class MemoryLimitedAttack(GreedyFool):
        def search(self, problem):
            if len(problem.clean) > 4:
                raise torch.OutOfMemoryError
            super().search(problem)

    actual = sparsegan.evaluate(build_small_cnn(), DATASET, MemoryLimitedAttack()).results
    expected = GreedyFool()(build_small_cnn(), IMAGES, LABELS)
    assert actual["pixels"].tolist() == expected.pixels.tolist()
