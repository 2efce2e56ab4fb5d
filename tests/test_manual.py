import json
import re
import shlex
import shutil
from pathlib import Path

import model_fixtures
import pytest
from helpers import DISABLE_WANDB, MODEL_FIXTURES_PATH, ROOT, run_command

from sparsegan import __version__
from sparsegan.api.grids import build_cells
from sparsegan.data.images import to_pil_image
from sparsegan.jobs.grid_file import read_grid

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TRAINING_OPTIONS = ["--trainer.max_steps", "2", "--batch_size", "2", *DISABLE_WANDB]
SPEEDUP_OPTIONS = {
    "attack": ["--limit", "2", "--check_accuracy", "false", *DISABLE_WANDB],
    "harden": [*TRAINING_OPTIONS, "--attack.budget", "20", "--check_budget", "20"],
    "train": [*TRAINING_OPTIONS, "--model.width", "2"],
}


def list_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_examples_run(page, capsys, monkeypatch):
    """`sh` and `python` blocks are run. `console` blocks need downloads or hardware."""
    Path("mine.py").write_text(
        "from model_fixtures import build_small_cnn as build, build_perturbed_cnn as other\n"
    )
    shutil.copy(MODEL_FIXTURES_PATH, ".")
    monkeypatch.syspath_prepend(Path.cwd())
    images, labels = model_fixtures.make_labelled_images(model_fixtures.build_small_cnn(), 12)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(f"photos/{label}/{index}.png")
    namespace = {}
    for snippet in list_code_blocks(page, "python"):
        exec(snippet, namespace)
    for block in list_code_blocks(page, "sh"):
        for arguments in (
            shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()
        ):
            if arguments[:1] == ["sparsegan"]:
                run_command(*arguments[1:], *SPEEDUP_OPTIONS.get(arguments[1], []))
                assert capsys.readouterr().out
    for snippet in list_code_blocks(page, "yaml") if page.name == "grids.md" else ():
        Path("grid.yaml").write_text(snippet)
        assert len(build_cells(read_grid(Path("grid.yaml")))) == 12
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_tutorial_is_stored_without_outputs():
    """`make docs` executes the notebook."""
    notebook = json.loads((ROOT / "docs/tutorial.ipynb").read_text())
    assert not any(cell.get("outputs") for cell in notebook["cells"])


def test_changelog_and_citation_state_current_version():
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
    assert f"\nversion: {__version__}\n" in (ROOT / "CITATION.cff").read_text()
