"""Detect 10-, 12- or 14-bit data in 16-bit files, which would decode as nearly black."""

from contextlib import suppress

import numpy as np

from sparsegan.data.images import ImageDecodeError, open_image
from sparsegan.data.source import Source, sample_indices
from sparsegan.utils.errors import ConfigError, DataError

_SAMPLE_SIZE = 16
_MIN_16_BIT_PEAK = 2**14


def check_bit_depth(source: Source, origin: object) -> None:
    if source.bits is not None and not 8 <= source.bits <= 16:
        raise ConfigError(f"bits must be in [8, 16], got {source.bits}.")
    if source.bits == 16:
        return
    gray_peaks, color_peaks = [], []
    # Sample only the start of a Parquet file, because each row group is read in full.
    count = len(source.ids) if source.blocks is None else min(len(source.ids), 4 * _SAMPLE_SIZE)
    for index in sample_indices(count, _SAMPLE_SIZE):
        item = source.items[index]
        if isinstance(item, np.ndarray):
            return
        with suppress(ImageDecodeError), open_image(item) as image:  # reported per image later
            if image.mode.startswith("I"):
                gray_peaks.append(int(np.asarray(image).max()))
            elif ";16" in str(getattr(image, "tile", "")) and image.format in ("PNG", "TIFF"):
                color_peaks.append(256 * int(np.asarray(image.convert("RGB")).max()))
    if not source.bits and gray_peaks and max(gray_peaks) < _MIN_16_BIT_PEAK:
        raise DataError(
            f"{origin} has 16-bit images whose maximum is {max(gray_peaks)} of 65535. Pass their "
            "bit depth, such as --bits 12, or --bits 16 if they are nearly black."
        )
    if color_peaks and max(color_peaks) < _MIN_16_BIT_PEAK:
        raise DataError(
            f"{origin} has 16-bit color images whose maximum is about {max(color_peaks)} of 65535. "
            "Save them with 8 bits, or pass --bits 16 if they are nearly black."
        )
