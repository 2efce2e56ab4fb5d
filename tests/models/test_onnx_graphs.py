"""The outputs of ONNX graphs, and their conversion to torch."""

import hashlib
import os

import model_fixtures
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

from sparsegan.config import ModelOptions
from sparsegan.models import load_model, threads
from sparsegan.models.conversion import has_conversion, use_conversion_only
from sparsegan.models.outputs import extract_scores

pytestmark = pytest.mark.filterwarnings("ignore")
IMAGES = model_fixtures.make_images(5) / 255


def export_model(net, batch_size=None):
    axes = None if batch_size else {"x": {0: "n"}}
    example = (IMAGES[: batch_size or 2],)
    torch.onnx.export(
        net.eval(), example, "model.onnx", input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    return "model.onnx"


def assert_margins_close(actual, expected):
    torch.testing.assert_close(
        *(x.flatten(1).log_softmax(1) for x in (actual, expected)), atol=1e-2, rtol=1e-4
    )


@pytest.mark.parametrize(
    "head",
    [
        lambda z: ((scores := z.softmax(1)).argmax(1), scores),
        lambda z: z.softmax(1).reshape(-1, 4, 1, 1).double(),
        lambda z: 100 * z.softmax(1),
        lambda z: (weights := (z - z.amax(1, True)).exp()) / weights.sum(1, True),
    ],
    ids=["shared", "reshaped", "percent", "decomposed"],
)
def test_bypass_saturated_softmax(head):
    net = model_fixtures.WrappedModel(model_fixtures.build_small_cnn(), lambda z: 200 * z)
    model = load_model(export_model(model_fixtures.WrappedModel(net, head)))
    assert has_conversion(model)
    assert_margins_close(extract_scores(model(IMAGES)).float(), net(IMAGES))


def test_bypass_thresholded_sigmoid():
    net = model_fixtures.WrappedModel(
        model_fixtures.build_small_cnn(1), lambda z: ((score := z.sigmoid()), score > 0.5)
    )
    actual = extract_scores(load_model(export_model(net))(IMAGES))
    torch.testing.assert_close(actual, model_fixtures.build_small_cnn(1)(IMAGES), atol=1e-4, rtol=0)


def test_keep_file_digest_when_rewriting_outputs():
    net = model_fixtures.WrappedModel(
        model_fixtures.build_small_cnn(), lambda z: 100 * z.softmax(1)
    )
    graph = onnx.load(export_model(net)).SerializeToString()
    assert load_model("model.onnx").file_digest == hashlib.sha256(graph).hexdigest()[:16]


@pytest.mark.parametrize(
    ("key_type", "attribute", "keys"),
    [
        (TensorProto.STRING, "classlabels_strings", ["d", "c", "b", "a"]),
        (TensorProto.INT64, "classlabels_int64s", [10, 20, 30, 40]),
    ],
)
def test_read_zipmap_with_string_output(key_type, attribute, keys):
    proto = onnx.load(
        export_model(
            model_fixtures.WrappedModel(model_fixtures.build_small_cnn(), lambda z: z.softmax(1))
        )
    )
    scores_name = proto.graph.output.pop().name
    proto.graph.initializer.append(helper.make_tensor("names", TensorProto.STRING, [4], [b"x"] * 4))
    proto.graph.node.extend(
        [
            helper.make_node("ArgMax", [scores_name], ["index"], axis=1),
            helper.make_node("Gather", ["names", "index"], ["label"]),
            helper.make_node(
                "ZipMap", [scores_name], ["map"], domain="ai.onnx.ml", **{attribute: keys}
            ),
        ]
    )
    entry = helper.make_map_type_proto(
        key_type, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    proto.graph.output.append(helper.make_tensor_value_info("label", TensorProto.STRING, None))
    proto.graph.output.append(helper.make_value_info("map", helper.make_sequence_type_proto(entry)))
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(proto, "model.onnx")
    model = load_model("model.onnx")
    assert model.class_names == [str(key) for key in keys]
    assert has_conversion(model)
    assert_margins_close(extract_scores(model(IMAGES)), model_fixtures.build_small_cnn()(IMAGES))


@pytest.mark.parametrize(
    "layer", [nn.BatchNorm2d(8), nn.BatchNorm2d(8, affine=False), nn.GroupNorm(2, 8)], ids=repr
)
def test_convert_normalization_layers(layer):
    layers = list(model_fixtures.build_small_cnn())
    net = nn.Sequential(*layers[:3], layer, *layers[3:])
    model = load_model(export_model(net))
    assert has_conversion(model)
    with use_conversion_only():
        torch.testing.assert_close(extract_scores(model(IMAGES)), net(IMAGES), atol=1e-3, rtol=0)


def test_run_conversion_without_onnxruntime(monkeypatch):
    net = model_fixtures.WrappedModel(
        model_fixtures.build_small_cnn(), lambda z: (z.argmax(1), z[:, :2].exp(), z)
    )
    model = load_model(export_model(net), ModelOptions(output=2))
    expected = model(IMAGES)
    monkeypatch.setattr(model.net, "_run_session", None)
    with use_conversion_only():
        torch.testing.assert_close(model(IMAGES), expected, atol=1e-4, rtol=0)


def test_run_fixed_batch_conversion_on_device_in_one_call():
    """The meta device raises if a constant stays on the CPU, or if a shape is read from it."""
    offsets = torch.arange(4.0)
    net = model_fixtures.WrappedModel(
        model_fixtures.build_small_cnn(), lambda z: (z + offsets).reshape(1, 2, 2).reshape(1, 4)
    )
    model, calls = load_model(export_model(net, batch_size=1)).to("meta"), []
    model.net.converted.register_forward_hook(lambda *_: calls.append(1))
    with use_conversion_only():
        scores = extract_scores(model(IMAGES.to("meta")))
    assert (scores.device.type, scores.shape, len(calls)) == ("meta", (5, 4), 1)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 16),
        ({"WORLD_SIZE": "4"}, 4),
        ({"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "2"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "8", "SLURM_CPUS_PER_TASK": "6"}, 6),
        ({"WORLD_SIZE": "64"}, 1),
    ],
)
def test_divide_threads_between_ranks(monkeypatch, environment, expected):
    model = load_model(export_model(model_fixtures.build_small_cnn()))
    for name in (*threads.RANK_COUNT_VARIABLES, "SLURM_CPUS_PER_TASK"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    assert model.net.session.get_session_options().intra_op_num_threads == expected
