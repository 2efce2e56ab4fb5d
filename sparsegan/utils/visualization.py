"""Render adversarial examples with markers that locate even a single perturbed pixel."""

import io
from dataclasses import dataclass, field

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from PIL.Image import Resampling

from sparsegan.utils.formatting import format_count

PANEL_SIDE = 288
MAX_CROP_SIDE = 24
# Above this count or fraction of perturbed pixels, an overlay replaces the circular markers.
MAX_MARKER_COUNT, MAX_MARKED_FRACTION = 300, 0.02


@dataclass
class Example:
    """An original and an adversarial uint8 image `(C, H, W)`, with uint8 heat maps `(H, W)`."""

    original: np.ndarray
    adversarial: np.ndarray
    original_caption: str
    adversarial_caption: str
    id: str = ""
    maps: dict[str, np.ndarray] = field(default_factory=dict)
    unit_size: tuple[int, str] | None = None  # the size in the attack's unit, such as (2, "rows")
    visibility: float = 0.0
    peak_position: tuple[int, int] = (0, 0)  # row and column of the highest visibility
    overlays: np.ndarray | None = None  # both images with their predictions, as `(2, H, W, 3)`

    @property
    def perturbed_mask(self) -> np.ndarray:
        return np.asarray((self.original != self.adversarial).any(0))

    @property
    def pixel_count(self) -> int:
        return int(self.perturbed_mask.sum())

    @property
    def size(self) -> tuple[int, str]:
        return self.unit_size or (self.pixel_count, "pixels")

    def render_panels(self) -> list[tuple[str, Image.Image]]:
        """Return captioned panels of both images, the marked perturbation, and each heat map."""
        original, adversarial = (
            map(_render_panel, (self.original, self.adversarial))
            if self.overlays is None
            else map(Image.fromarray, self.overlays)
        )
        panels = [
            (f"Original: {self.original_caption}", original),
            (f"Adversarial: {self.adversarial_caption}", adversarial),
            (format_count(*self.size).replace(" ", " changed ", 1), self._mark_perturbation()),
        ]
        for name, heat_map in self.maps.items():
            colors = colormaps["viridis"](heat_map, bytes=True)
            panels.append((name, _render_panel(colors.transpose(2, 0, 1))))
        return panels

    def render_zoomed_crops(self) -> list[tuple[str, Image.Image]]:
        """Return captioned crops of both images around `peak_position`."""
        shape = np.array(self.original.shape[1:])
        side = min(max(min(shape) // 3, 4), MAX_CROP_SIDE, *shape)
        top, left = (np.array(self.peak_position) - side // 2).clip(0, shape - side)
        crop = np.s_[:, top : top + side, left : left + side]
        return [
            (f"Close up, {side} x {side}: original", _render_panel(self.original[crop])),
            (f"Close up: visibility {self.visibility:.2f}", _render_panel(self.adversarial[crop])),
        ]

    def _mark_perturbation(self) -> Image.Image:
        panel, mask = _render_panel(self.adversarial), self.perturbed_mask
        if self.pixel_count > min(MAX_MARKER_COUNT, max(MAX_MARKED_FRACTION * mask.size, 5)):
            coverage = Image.fromarray(mask.astype(np.float32)).resize(panel.size, Resampling.BOX)
            alpha = Image.fromarray(np.uint8(160) * (np.asarray(coverage) > 0))
            return Image.composite(Image.new("RGB", panel.size, "magenta"), panel, alpha)
        scale, draw = panel.width / mask.shape[1], ImageDraw.Draw(panel)
        radius = max(1.1 * scale, 8 if self.pixel_count < 30 else 4)
        for width, color, padding in ((4, "black", 1), (2, "yellow", 0)):
            for y, x in (np.argwhere(mask) + 0.5) * scale:
                draw.circle((x, y), radius + padding, outline=color, width=width)
        return panel


def _render_panel(image: np.ndarray) -> Image.Image:
    """Return an RGB image of about `PANEL_SIDE` pixels, upscaled only by an integer factor."""
    array = image[0] if len(image) < 3 else image[:3].transpose(1, 2, 0)
    panel = Image.fromarray(array).convert("RGB")
    if (factor := PANEL_SIDE // max(panel.size)) > 1:
        return panel.resize((panel.width * factor, panel.height * factor), Resampling.NEAREST)
    panel.thumbnail((PANEL_SIDE + 32, PANEL_SIDE + 32))
    return panel


def plot_gallery(examples: list[Example]) -> Figure:
    """Return a figure with one row of panels per example."""
    rows = [example.render_panels() for example in examples]
    column_count = max(map(len, rows), default=1)
    figure = NotebookFigure((2.4 * column_count, 2.6 * max(len(rows), 1)), layout="constrained")
    if not rows:
        figure.text(0.5, 0.5, "No image was fooled", ha="center")
    for row, panels in enumerate(rows):
        for column, (caption, panel) in enumerate(panels):
            axes = figure.add_subplot(len(rows), column_count, row * column_count + column + 1)
            axes.imshow(panel)
            axes.set_title(caption, fontsize=9, parse_math=False)
            axes.set_axis_off()
    return figure


class NotebookFigure(Figure):
    """A figure that a notebook displays without pyplot."""

    def _repr_png_(self) -> bytes:
        encoded = io.BytesIO()
        self.savefig(encoded, format="png")
        return encoded.getvalue()
