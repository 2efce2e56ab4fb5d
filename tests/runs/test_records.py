import model_fixtures
import torch

from sparsegan.attacks import GreedyFool
from sparsegan.runs import records
from sparsegan.runs.records import (
    build_table,
    compute_checksum,
    measure_rows,
    measure_successes,
    reconstruct_image,
)


def test_rows_match_their_images_across_chunks(monkeypatch):
    model = model_fixtures.build_small_cnn()
    images, labels = model_fixtures.make_labelled_images(model, 7)
    labels[[0, 4]] = (labels[[0, 4]] + 1) % 4
    result = GreedyFool()(model, images, labels)
    monkeypatch.setattr(records, "MAX_CHUNK_VALUES", 2 * images[0].numel())
    rows = build_table(result, labels, None, measure_successes(result, "pixels"), {}).to_pylist()
    assert [row["status"] == "fooled" for row in rows] == [i not in (0, 4) for i in range(7)]
    for index, row in enumerate(rows):
        assert row["checksum"] == compute_checksum(images[index])
        assert row["prediction"] == result.logits[index].argmax()
        if row["status"] == "fooled":
            (expected,) = measure_rows(images[index, None], result.images[index, None])
            assert {name: row[name] for name in expected} == expected
            assert torch.equal(reconstruct_image(images[index], row), result.images[index])
            assert row["improved_to"][-1] == row["size"]
        else:
            assert row["where"] is row["size"] is row["visibility"] is row["improved_to"] is None
