"""Draw detections and label maps on an image."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont
from PIL.Image import Resampling

OVERLAY_SIDE = 512
_LABEL_MAP_OPACITY = 0.55
_FONT_SIZE, _LINE_WIDTH = 16, 3


def _get_class_colors(labels: np.ndarray) -> np.ndarray:
    """Return uint8 RGB colors, which repeat after 20 classes. The saturated ones come first."""
    palette = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)], bytes=True)
    return np.asarray(palette[labels % len(palette), :3])


def _resize_to_canvas(image: np.ndarray) -> Image.Image:
    """Return a uint8 image `(C, H, W)` in RGB, with a longer side of `OVERLAY_SIDE`."""
    canvas = Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))
    scale = OVERLAY_SIDE / max(canvas.size)
    width, height = (max(round(side * scale), 1) for side in canvas.size)
    method = Resampling.NEAREST if scale >= 1 else Resampling.BOX
    return canvas.convert("RGB").resize((width, height), method)


def draw_boxes(
    image: np.ndarray, boxes: np.ndarray, labels: Sequence[int], captions: Sequence[str]
) -> np.ndarray:
    """Return uint8 `(H, W, 3)` with `boxes` `(M, 4)`, in xyxy pixels of `image` `(C, H, W)`."""
    canvas = _resize_to_canvas(image)
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(_FONT_SIZE)
    corners = np.nan_to_num(boxes).reshape(-1, 2, 2) * (canvas.width / image.shape[2])
    corners = np.sort(corners, 1).clip(0, np.subtract(canvas.size, 1)).reshape(-1, 4)
    colors = map(tuple, _get_class_colors(np.array(labels, int)).tolist())
    for box, color, caption in reversed(list(zip(corners.tolist(), colors, captions, strict=True))):
        draw.rectangle(box, outline=color, width=_LINE_WIDTH)
        width, height = draw.textlength(caption, font) + 2 * _LINE_WIDTH, _FONT_SIZE + 4
        left, top = max(min(box[0], canvas.width - width), 0), max(box[1] - height, 0)
        draw.rectangle((left, top, left + width, top + height), color)
        draw.text((left + _LINE_WIDTH, top), caption, "white", font)
    return np.asarray(canvas)


def draw_label_map(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return uint8 `(H, W, 3)`: `image` `(C, H, W)`, blended with a color for each of `labels`."""
    canvas = _resize_to_canvas(image)
    colors = Image.fromarray(_get_class_colors(labels)).resize(canvas.size, Resampling.NEAREST)
    return np.asarray(Image.blend(canvas, colors, _LABEL_MAP_OPACITY))
