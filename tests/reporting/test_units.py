"""Runs with the unit "rows", whose sizes are ordered differently from their pixel counts."""

import model_fixtures
import torch

import sparsegan
from sparsegan.attacks import External
from sparsegan.reporting.compare import compare_runs
from sparsegan.reporting.curves import compute_success_curve, plot_success_curves
from sparsegan.runs.gallery import load_gallery
from sparsegan.runs.run import Run


def create_rectangle_run(shapes, run_directory):
    """Return a run that fools each image with a rectangle of the given (height, width)."""
    remaining_shapes = iter(shapes)

    def perturb_images(model, images, labels):
        for image, (height, width) in zip(images, remaining_shapes, strict=False):
            image[:, -height:, -width:] = 1
        return images

    images = model_fixtures.make_images(len(shapes)) // 2
    dataset = torch.utils.data.TensorDataset(images, torch.zeros(len(shapes)).long())
    attack = External(function=perturb_images, unit="rows")
    sparsegan.evaluate(model_fixtures.LastPixelModel(), dataset, attack, out=run_directory)
    return Run(run_directory)


def test_curve_and_gallery_use_attack_unit():
    run = create_rectangle_run([(n, 12 if n < 4 else 1) for n in range(1, 11)], "run")
    sizes, rates = compute_success_curve(run.results)
    assert (sizes.tolist(), rates[2]) == (list(range(1, 11)), 0.3)
    assert "(rows)" in plot_success_curves({"": run.results}, run.unit).axes[0].get_xlabel()
    gallery = load_gallery(run)
    assert [example.size[0] for example in gallery] == [1, 2, 4, 5, 6, 7, 9, 10]
    captions = [example.render_panels()[2][0].split() for example in gallery[:2]]
    assert [(tokens[0], tokens[-1]) for tokens in captions] == [("1", "row"), ("2", "rows")]


def test_per_image_best_and_paired_difference_use_attack_unit():
    comparison = compare_runs(
        [create_rectangle_run([(1, 9)] * 2, "wide"), create_rectangle_run([(3, 1)] * 2, "tall")]
    )
    best = comparison.rows[-1]
    assert (best["mean_size"], best["mean_pixels"]) == (1, 9)
    header, (row,) = comparison.tables["Paired differences"]
    assert (header[2], row[2][:5]) == ("Rows where both succeed", "+2.00")
    assert "Median rows" in comparison.tables["Runs"][0]
