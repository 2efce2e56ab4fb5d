"""Attacks and the engine's execution paths on models that are not classifiers."""

from dataclasses import dataclass

import pytest
import torch
from model_fixtures import make_images
from torch import nn
from torch.nn import functional as F

from sparsegan import attacks as A
from sparsegan import criteria as C
from sparsegan.engine import Flag, diagnose_gradients
from sparsegan.engine.fast_paths import incremental
from sparsegan.engine.problem.criterion_binding import measure_margins
from sparsegan.engine.problem.flags import InconclusiveAttackWarning
from sparsegan.utils.errors import ConfigError, DataError

IMAGES = make_images(3, (3, 8, 8))


class DenseModel(nn.Module):
    """Returns `head` of features (N, 4, 8, 8), whose mean on random images is about 0."""

    def __init__(self, head):
        super().__init__()
        self.head, self.conv, self.norm = head, nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        weights = torch.randn(4, 3, 3, 3, generator=torch.Generator().manual_seed(0))
        self.conv.weight.data, self.conv.bias.data = weights, torch.zeros(4)
        self.eval()

    def forward(self, images):
        return self.head(self.norm(self.conv(images - 0.5)))


def detect_objects(features):
    scores = (F.avg_pool2d(features[:, :2], 4) * 4 - 0.1).sigmoid().flatten(2).mT
    corners = torch.arange(4.0, device=scores.device)[:, None] * 2 + torch.arange(4) // 2 * 2
    return {"boxes": corners.expand(len(scores), -1, -1), "scores": scores}


def pool_features(features):
    return 4 * F.avg_pool2d(features, 4).flatten(1)


@dataclass
class CountDrops(C.Criterion):
    """A user's criterion, on outputs of mixed dtypes."""

    drop: float = 1.0

    def compute_margin(self, outputs, reference):
        assert outputs["size"].dtype == torch.long
        return outputs["count"] - reference["count"] + self.drop


def count_objects(features):
    counts = pool_features(features).sum(1)
    return {"count": counts, "size": torch.full_like(counts, 8, dtype=torch.long)}


# The model's head, the criterion, and an independent test of success.
TASKS = {
    "detection": (
        detect_objects,
        C.ObjectVanishing(),
        lambda new, _: new["scores"].amax((1, 2)) < 0.5,
    ),
    "segmentation": (
        lambda features: features,
        C.SegmentationError(fraction=0.25),
        lambda new, old: (new.argmax(1) != old.argmax(1)).sum((1, 2)) >= 16,
    ),
    "embedding": (
        pool_features,
        C.EmbeddingDistance(max_cosine=0.7),
        lambda new, old: F.cosine_similarity(new, old) < 0.7,
    ),
    "multi_label": (
        pool_features,
        C.MultiLabelError(),
        lambda new, old: ((new > 0) != (old > 0)).any(1),
    ),
    "regression": (
        pool_features,
        C.RegressionError(tolerance=1),
        lambda new, old: (new - old).abs().amax(1) > 1,
    ),
    "custom": (count_objects, CountDrops(), lambda new, old: new["count"] < old["count"] - 1),
}


def run_verified_attack(attack, task, model=None, **arguments):
    head, criterion, is_success = TASKS[task]
    result = attack(model or DenseModel(head), IMAGES, criterion=criterion, **arguments)
    exact_model = DenseModel(head)
    assert result.success.equal(
        is_success(exact_model(result.images / 255), exact_model(IMAGES / 255))
    )
    measured = measure_margins(exact_model, criterion, IMAGES, result.images)
    torch.testing.assert_close(result.margin, measured.margin, atol=1e-4, rtol=0)
    torch.testing.assert_close(result.clean_margin, measured.clean_margin, atol=1e-4, rtol=0)
    assert (result.forwards + result.backwards).max() <= attack.get_max_passes()
    assert not result.error.any()
    return result


@pytest.mark.parametrize("task", TASKS)
def test_greedyswap_fools_every_task(task):
    result = run_verified_attack(A.GreedySwap(budget=120, chunk=2), task)
    assert result.success.all()
    assert result.pixels.max() <= 16


@pytest.mark.parametrize("task", ["detection", "embedding"])
@pytest.mark.parametrize(
    "attack",
    [
        A.Audit(budget=120, unit="rows"),
        A.GreedySwap(budget=40, distortion="sigma", eps=200),
        A.GreedyFool(),
        A.SigmaZero(steps=10),
        A.SparseFool(steps=5),
        A.PGD0(pixels=20, restarts=1, steps=60, step_size=0.05),
        A.SparsePGD(pixels=20, steps=20),
        A.SparseRS(pixels=8, budget=300),
    ],
    ids=lambda attack: type(attack).__name__,
)
def test_attacks_accept_any_criterion(attack, task):
    assert run_verified_attack(attack, task).success.any()


@pytest.mark.parametrize("attack_class", [A.JSMA, A.ATOA, A.FGSM])
def test_an_attack_that_needs_class_logits_says_so(attack_class):
    with pytest.raises(ConfigError, match="needs class logits, and cannot use ObjectVanishing"):
        run_verified_attack(attack_class(), "detection")


def test_mask_and_eps_hold():
    mask = torch.arange(8).expand(8, 8) < 5
    result = run_verified_attack(A.GreedySwap(budget=40, eps=60), "segmentation", mask=mask)
    assert result.success.all()
    assert ((result.images.long() - IMAGES).abs() <= 60 * mask).all()


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_padded_and_replayed_passes_change_no_result(task):
    eager, static = (
        run_verified_attack(A.GreedySwap(budget=40, static_shapes=x, chunk=4), task)
        for x in (False, True)
    )
    assert "emulated_graphs" in static.execution.optimizations
    assert static.images.equal(eager.images)


@pytest.mark.parametrize("task", ["detection", "segmentation", "embedding"])
def test_bfloat16_successes_hold_in_float32(task):
    result = run_verified_attack(A.GreedySwap(budget=60, precision="bfloat16"), task)
    assert result.execution.precisions == {"bfloat16"}
    assert result.success.all()


def test_incremental_passes_return_structured_outputs(monkeypatch):
    attack = A.OnePixelScan(budget=40)
    dense = run_verified_attack(attack, "custom")
    monkeypatch.setattr(incremental, "MIN_MULTIPLICATIONS", 0)
    result = run_verified_attack(attack, "custom")
    assert "incremental_passes" in result.execution.optimizations
    assert result.success.any()
    assert result.images.equal(dense.images)


def test_chunks_halve_when_memory_runs_out():
    def detect_one_image(features):
        if len(features) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return detect_objects(features)

    result = run_verified_attack(A.GreedyFool(), "detection", DenseModel(detect_one_image))
    assert result.success.all()
    assert "chunk" in dict(result.execution.fallbacks)


def test_references_of_different_sizes_are_padded():
    model = DenseModel(detect_objects)
    outputs = model(IMAGES / 255)
    scores, labels = outputs["scores"].max(2)
    labels = labels.where((scores > 0.5) & (torch.arange(4) < torch.tensor([[4], [2], [0]])), -1)
    annotations = {"boxes": outputs["boxes"], "labels": labels}
    result = A.GreedyFool(chunk=1)(model, IMAGES, annotations, criterion=C.ObjectVanishing())
    assert result.success.tolist() == [True, True, False]
    assert result.misclassified.tolist() == [False, False, True]
    new_scores = model(result.images / 255)["scores"].gather(2, labels.clamp(min=0)[..., None])
    assert (new_scores[labels >= 0] < 0.5).all()


class DetectorWithNMS(DenseModel):
    def __init__(self, rescore):
        super().__init__(detect_objects)
        self.rescore = rescore

    def detect(self, images):
        outputs = self(images)
        scores, labels = self.rescore(outputs["scores"]).max(2)
        return [
            {"boxes": boxes[x > 0.48], "scores": x[x > 0.48], "labels": classes[x > 0.48]}
            for boxes, x, classes in zip(outputs["boxes"], scores, labels, strict=True)
        ]


def test_success_is_checked_after_the_models_own_nms():
    attack, criterion = A.GreedySwap(budget=40, static_shapes=True), C.ObjectVanishing()
    assert run_verified_attack(A.GreedyFool(), "detection").success.all()
    result = attack(DetectorWithNMS(lambda x: x), IMAGES, criterion=criterion)
    assert result.success.all()
    assert (result.forwards + result.backwards).max() <= 40
    assert attack(DetectorWithNMS(lambda x: 0 * x), IMAGES, criterion=criterion).misclassified.all()
    with pytest.warns(InconclusiveAttackWarning, match="own NMS"):
        result = attack(DetectorWithNMS(lambda x: x**0.01), IMAGES, criterion=criterion)
    assert (result.error & result.flags[Flag.REJECTED_BY_POSTPROCESSING] & ~result.success).all()
    assert result.images.equal(IMAGES)


def test_paired_images_are_embedded():
    model, targets = DenseModel(pool_features), IMAGES.roll(1, 0)
    criterion = C.EmbeddingDistance(min_cosine=0.8)
    result = A.GreedySwap(budget=60, chunk=2)(model, IMAGES, targets, criterion=criterion)
    assert result.success.all()
    assert (F.cosine_similarity(model(result.images / 255), model(targets / 255)) > 0.8).all()
    assert diagnose_gradients(model, IMAGES, None, C.EmbeddingDistance()) == ("usable", "")
    with pytest.raises(DataError, match="annotations for 3 images"):
        A.GreedySwap()(model, IMAGES, targets[:2], criterion=criterion)


def test_outputs_that_are_not_finite_are_an_error():
    model = DenseModel(lambda x: F.interpolate(x, 64).index_fill(3, torch.tensor(1), torch.nan))
    with pytest.warns(InconclusiveAttackWarning, match="not finite"):
        result = A.GreedySwap()(model, IMAGES, criterion=C.SegmentationError())
    assert (result.error & result.clean_margin.isnan() & ~result.misclassified).all()


def test_a_margin_without_a_gradient_is_searched_by_queries():
    class ThreeSignsChange(C.Criterion):
        def compute_margin(self, outputs, reference):
            return 2.5 - (outputs.sign() != reference.sign()).sum(1)

    result = A.GreedySwap(budget=60)(
        DenseModel(pool_features), IMAGES, criterion=ThreeSignsChange()
    )
    assert (result.success & result.flags[Flag.GRADIENT_FREE]).all()


@pytest.mark.parametrize(
    ("compute_margin", "message"),
    [
        (lambda self, outputs, _: outputs.sum(), r"must return floats of \(3,\)"),
        (lambda self, outputs, _: outputs.boxes, "criterion raised AttributeError.*, at test_"),
    ],
)
def test_errors_in_a_users_criterion_are_short(compute_margin, message):
    criterion = type("Broken", (C.Criterion,), {"compute_margin": compute_margin})()
    with pytest.raises(ConfigError, match=message):
        A.GreedySwap()(DenseModel(pool_features), IMAGES, criterion=criterion)


def test_a_classifier_without_labels_is_attacked_at_its_predictions():
    model, attack = DenseModel(pool_features), A.GreedyFool()
    expected = attack(model, IMAGES, model(IMAGES / 255).argmax(1))
    assert attack(model, IMAGES).images.equal(expected.images)
    with pytest.raises(ConfigError, match="targets are classes"):
        attack(model, IMAGES, targets=1, criterion=C.EmbeddingDistance())
