from run_fixtures import create_run

from sparsegan.reporting import text
from sparsegan.reporting.imperceptibility import plot_imperceptibility
from sparsegan.runs.run import CONTROL_SUFFIX
from sparsegan.utils.files import write_json


def test_plots_use_strongest_detector_and_mean_pixels():
    min_sizes = {"sparse": [1, 3], "dense": [4, 6], "unattacked": [0]}
    runs = {name: create_run(sizes, name) for name, sizes in min_sizes.items()}
    for name, accuracy in {"cnn": 0.6, "deep": 0.8, f"cnn{CONTROL_SUFFIX}": 0.9}.items():
        result = {"detector": name, "accuracy": accuracy, "interval": [0.55, 0.95]}
        write_json(runs["dense"].directory / "detect" / f"{name}.json", result)
    figures = plot_imperceptibility(runs)
    assert figures["Detection"].axes[0].lines[0].get_xydata().tolist() == [[5, 0.8]]
    assert [line.get_xdata()[0] for line in figures["Visibility"].axes[0].lines] == [2, 5]
    detectability = text.format_detectability(runs["dense"])
    assert "deep" in detectability and "80.0%" in detectability
    assert not text.format_detectability(runs["sparse"])
