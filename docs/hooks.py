"""MkDocs hooks that add README.md and CHANGELOG.md to the site."""

import os
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]
_SOURCES_BY_PAGE = {"index.md": "README.md", "changelog.md": "CHANGELOG.md"}

# The notebook's kernel inherits this. Without ipywidgets, tqdm warns on import.
os.environ.setdefault("PYTHONWARNINGS", "ignore:IProgress not found")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for page, source in _SOURCES_BY_PAGE.items():
        content = (_ROOT / source).read_text(encoding="utf-8")
        content = content.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
        files.append(File.generated(config, page, content=content))
    return files
