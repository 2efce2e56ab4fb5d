"""Encode and write PNG files, in child processes when there are many.

Encoding small images in threads would hold the GIL that the attack needs to launch kernels. The
children run this file as a script, which imports only Pillow. Unlike `multiprocessing`, that
neither forks a process with threads nor runs the user's main module again.
"""

import io
import logging
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from PIL import Image

log = logging.getLogger("sparsegan")
FILE_COST_PIXELS = 2**11  # the fixed cost of one file, as the pixels that take as long to encode
MIN_PIXELS_PER_PROCESS = 2**20  # less work takes less time than an interpreter's startup
FSYNC_THREAD_COUNT = 8  # file systems combine concurrent fsync calls


def write_png_files(
    paths: list[str], pixels: bytes, shape: tuple[int, int, int], max_processes: int
) -> None:
    """Write one PNG for each path, and return when all are on disk.

    Args:
        paths: The files to create or overwrite. Missing directories are created.
        pixels: The uint8 images, as a contiguous `(len(paths), H, W, C)` array.
        shape: `(H, W, C)`, with 1 or 3 channels.
        max_processes: The most child processes to start.
    """
    height, width, channels = shape
    cost = len(paths) * (height * width + FILE_COST_PIXELS)
    process_count = min(cost // MIN_PIXELS_PER_PROCESS, max_processes, len(paths))
    if process_count == 0:
        _write_files(paths, pixels, shape)
        return

    def write_shard(index: int) -> None:
        start, stop = (len(paths) * bound // process_count for bound in (index, index + 1))
        image_bytes = height * width * channels
        shard = paths[start:stop], pixels[start * image_bytes : stop * image_bytes], shape
        if not _run_child_process(pickle.dumps(shard)):
            log.debug("A PNG process failed. Writing its %d files in this process.", stop - start)
            _write_files(*shard)  # raises the child's error, unless it was transient

    with ThreadPoolExecutor(process_count) as executor:
        list(executor.map(write_shard, range(process_count)))


def _run_child_process(payload: bytes) -> bool:
    """Return whether a child process has written the pickled shard."""
    with suppress(OSError):
        child = subprocess.run(
            [sys.executable, "-P", __file__],
            input=payload,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=False,
        )
        return child.returncode == 0
    return False


def _write_files(paths: list[str], pixels: bytes, shape: tuple[int, int, int]) -> None:
    """A partly written file is harmless: its batch has no shard yet, so it is written again."""
    height, width, channels = shape
    mode, image_bytes = "L" if channels == 1 else "RGB", height * width * channels
    for directory in {Path(path).parent for path in paths}:
        directory.mkdir(parents=True, exist_ok=True)
    for index, path in enumerate(paths):
        data = pixels[index * image_bytes : (index + 1) * image_bytes]
        encoded = io.BytesIO()
        Image.frombytes(mode, (width, height), data).save(encoded, "png", compress_level=1)
        Path(path).write_bytes(encoded.getvalue())
    groups = [paths[start::FSYNC_THREAD_COUNT] for start in range(FSYNC_THREAD_COUNT)]
    with ThreadPoolExecutor(FSYNC_THREAD_COUNT) as executor:
        list(executor.map(_sync_files, filter(None, groups)))


def _sync_files(paths: list[str]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


if __name__ == "__main__":
    # A stop signal to the whole process group lets the parent finish the shard that it is writing.
    for name in {"SIGINT", "SIGTERM", "SIGUSR1"} & set(dir(signal)):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    _write_files(*pickle.load(sys.stdin.buffer))
