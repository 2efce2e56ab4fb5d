"""Margins and references of the built-in criteria, on outputs with known values."""

import math

import pytest
import torch
from torch.nn import functional as F

from sparsegan import criteria as C
from sparsegan.utils.errors import ConfigError, DataError, ModelSetupError

BOXES = torch.tensor([[[0.0, 0, 10, 10], [1, 0, 10, 10], [20, 20, 30, 30]]])
SCORES = torch.tensor([[[0.9, 0.1], [0.8, 0.2], [0.3, 0.7]]])
DETECTIONS = {"boxes": BOXES, "scores": SCORES}


def measure_margin(criterion, outputs, annotations=None, clean_outputs=None):
    clean_outputs = outputs if clean_outputs is None else clean_outputs
    reference = criterion.build_reference(criterion.select_outputs(clean_outputs), annotations)
    return criterion.compute_margin(criterion.select_outputs(outputs), reference).item()


def make_objects(boxes, labels):
    return {"boxes": torch.tensor([boxes]).view(1, -1, 4), "labels": torch.tensor([labels])}


@pytest.mark.parametrize(
    ("options", "annotations", "score"),
    [
        ({}, None, 0.9),
        ({"classes": [1]}, None, 0.7),
        ({"object_index": 0}, None, 0.9),
        ({"object_index": 1}, None, 0.7),  # the second anchor duplicates the first
        ({"object_index": 0, "classes": [1]}, None, 0.7),
        ({}, make_objects([[20, 20, 30, 30], [0, 0, 10, 10]], [1, -1]), 0.7),
        ({"object_index": 1}, make_objects([[0, 0, 10, 10], [20, 20, 30, 30]], [0, 0]), 0.3),
    ],
)
def test_detection_margin_is_the_logit_of_the_best_matching_score(options, annotations, score):
    margin = measure_margin(C.ObjectVanishing(**options), DETECTIONS, annotations)
    assert margin == pytest.approx(math.log(score / (1 - score)), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "annotations"),
    [
        ({"object_index": 2}, None),
        ({"object_index": 0, "score_threshold": 0.95}, None),
        ({}, make_objects([], [])),
        ({}, make_objects([[0, 0, 10, 30]], [0])),
        ({}, make_objects([[5, 5, 5, 5]], [0])),
    ],
)
def test_an_object_without_a_detection_has_a_negative_margin(options, annotations):
    assert measure_margin(C.ObjectVanishing(**options), DETECTIONS, annotations) < 0


def test_a_saturated_score_has_a_gradient():
    criterion, scores = C.ObjectVanishing(), SCORES.round().requires_grad_()
    outputs = {"boxes": BOXES, "scores": scores}
    criterion.compute_loss(outputs, criterion.build_reference(DETECTIONS)).backward()
    assert scores.grad.isfinite().all()
    assert (scores.grad[scores == 1] > 0).all()


RAMP = F.pad(torch.arange(1.0, 11).view(1, 1, 2, 5), (0, 0, 0, 0, 0, 1))  # margins from 1 to 10
TOP_ROW = torch.tensor([[[1] * 5, [0] * 5]])


@pytest.mark.parametrize(
    ("options", "annotations", "expected"),
    [
        ({}, None, 5),
        ({"fraction": 0.3}, None, 3),
        ({"fraction": 0.31}, None, 4),
        ({"fraction": 1}, None, 10),
        ({}, 255 * TOP_ROW, 8),
        ({"ignore_index": 11}, 255 * TOP_ROW, 8),
        ({}, {"region": TOP_ROW}, 3),
        ({"classes": [0]}, TOP_ROW, 8),
        ({"classes": [1]}, TOP_ROW, -3),
        ({"classes": [1]}, None, -1),  # there is no such pixel
        ({"fraction": 1}, torch.zeros(1, 4, 10), 10),
    ],
)
def test_segmentation_margin_is_a_quantile(options, annotations, expected):
    assert measure_margin(C.SegmentationError(**options), RAMP, annotations) == expected


def test_a_single_channel_of_probabilities_is_thresholded():
    probabilities = torch.full((1, 1, 2, 2), 0.8)
    margin = measure_margin(C.SegmentationError(), 1 - probabilities, clean_outputs=probabilities)
    assert margin == pytest.approx(-math.log(4))


def test_embedding_margins_and_the_gradient_at_the_reference():
    first, second = torch.tensor([[[3.0, 4, 0]], [[2, 0, 0]]])
    assert measure_margin(C.EmbeddingDistance(), first) == pytest.approx(0.5)
    assert measure_margin(C.EmbeddingDistance(max_cosine=0), first, second) == pytest.approx(0.6)
    assert measure_margin(C.EmbeddingDistance(min_cosine=0.9), first, second) == pytest.approx(0.3)
    criterion, leaf = C.EmbeddingDistance(), first.clone().requires_grad_()
    criterion.compute_loss(leaf, criterion.build_reference(first)).backward()
    assert leaf.grad.norm() > 0.05


def test_multi_label_and_regression_margins():
    outputs = torch.tensor([[3.0, -1, 2]])
    assert measure_margin(C.MultiLabelError(), outputs) == 1
    assert measure_margin(C.MultiLabelError(tags=[0, 2]), outputs) == 2
    assert measure_margin(C.MultiLabelError(), outputs, torch.tensor([[1, 0, 0]])) == -2
    criterion = C.MultiLabelError(probabilities=True)
    assert measure_margin(criterion, outputs.sigmoid()) == pytest.approx(1)
    assert measure_margin(C.RegressionError(tolerance=4), outputs, outputs.abs()) == 0.5
    assert measure_margin(C.RegressionError(tolerance=1), outputs[:, 0], torch.zeros(1)) == -2


@pytest.mark.parametrize(
    ("criterion_class", "options"),
    [
        (C.ObjectVanishing, {"score_threshold": 50}),
        (C.ObjectVanishing, {"object_index": -1}),
        (C.ObjectVanishing, {"classes": ["cat"]}),
        (C.SegmentationError, {"fraction": 0}),
        (C.EmbeddingDistance, {"max_cosine": 0.1, "min_cosine": 0.9}),
        (C.EmbeddingDistance, {"max_cosine": 1}),
        (C.MultiLabelError, {"tags": []}),
        (C.RegressionError, {"tolerance": math.nan}),
    ],
)
def test_invalid_options_are_named(criterion_class, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        criterion_class(**options)


@pytest.mark.parametrize(
    ("criterion", "outputs", "annotations", "error_type", "message"),
    [
        (C.ObjectVanishing(), RAMP, None, ModelSetupError, "must return boxes"),
        (C.ObjectVanishing(), {**DETECTIONS, "scores": -SCORES}, None, ModelSetupError, "probab"),
        (C.ObjectVanishing(classes=[2]), DETECTIONS, None, ConfigError, "classes has 2"),
        (C.ObjectVanishing(), DETECTIONS, make_objects([[0] * 4], [2]), DataError, "label 2"),
        (C.ObjectVanishing(), DETECTIONS, torch.zeros(1), DataError, "dict of boxes"),
        (C.SegmentationError(), SCORES[0], None, ModelSetupError, "N, classes, H, W"),
        (C.SegmentationError(), RAMP, 11 * TOP_ROW, DataError, "ignore_index is 255"),
        (C.SegmentationError(), RAMP, torch.zeros(1), DataError, "N, H, W"),
        (C.EmbeddingDistance(min_cosine=0.9), BOXES[0], None, DataError, "paired target"),
        (C.MultiLabelError(), SCORES[0], None, ModelSetupError, "probabilities"),
        (C.MultiLabelError(probabilities=True), BOXES[0], None, ModelSetupError, "outside"),
        (C.MultiLabelError(), BOXES[0], BOXES[0], DataError, "0 or 1"),
        (C.RegressionError(tolerance=1), BOXES[0], torch.zeros(3), DataError, "shape"),
    ],
)
def test_unusable_outputs_and_annotations(criterion, outputs, annotations, error_type, message):
    with pytest.raises(error_type, match=message):
        measure_margin(criterion, outputs, annotations)
