import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import run_attack

from sparsegan.reporting.verdict import format_headline
from sparsegan.runs.run import Run

VIEWPORT_WIDTHS = (360, 1400)
MEASURE_FRAMES_SCRIPT = """document.body.textContent = JSON.stringify(Array.from(frames, frame => {
    const page = frame.document, images = [...page.images];
    return {headline: page.querySelector('h1').innerText,
        overflows: page.documentElement.scrollWidth > frame.innerWidth,
        imageCount: images.length,
        brokenImageCount: images.filter(x => !x.naturalWidth || !x.src.startsWith('data:')).length,
        imagesPrecedeCommands: images.at(-1).offsetTop < page.querySelector('pre').offsetTop};
}))"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_report_renders_in_browser(data):
    run_directory = run_attack(data, "run", "--attack.distortion", "sigma")
    frames = "".join(
        f'<iframe src="{run_directory}/report.html" width="{width}"></iframe>'
        for width in VIEWPORT_WIDTHS
    )
    Path("frames.html").write_text(f'<body onload="{MEASURE_FRAMES_SCRIPT}">{frames}</body>')
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
             "--disable-background-networking", "--disable-component-update",
             "--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files",
             "--user-data-dir=profile"]  # fmt: skip
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, "--dump-dom", Path("frames.html").resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    expected = {
        "headline": format_headline(Run(run_directory)),
        "overflows": False,
        "imageCount": 1 + 8 * 6,
        "brokenImageCount": 0,
        "imagesPrecedeCommands": True,
    }
    assert json.loads(re.search(r">(\[.*\])</body>", dom)[1]) == [expected] * len(VIEWPORT_WIDTHS)
