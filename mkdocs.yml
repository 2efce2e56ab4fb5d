site_name: sparsegan
site_description: Sparse (L0) adversarial attacks on image classifiers
use_directory_urls: false  # so that site/index.html opens without a server
exclude_docs: hooks.py
hooks: [docs/hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Overview: index.md
  - tutorial.ipynb
  - Guide:
      - models-and-data.md
      - python.md
      - attacks.md
      - runs.md
      - tasks.md
      - criteria.md
      - black-box.md
      - hardening.md
      - maps.md
      - lightning.md
      - grids.md
      - clusters.md
  - Results:
      - benchmarks.md
      - papers.md
  - Development:
      - engine.md
      - architecture.md
  - reference.md
  - changelog.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocs-jupyter:
      include: ["*.ipynb"]
      execute: true
      allow_errors: false
      cache: false
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
