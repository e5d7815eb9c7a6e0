site_name: nnkit
theme:
  name: material
  font: false
  features: [content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
exclude_docs: '*.py*'
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            extensions: [docs/doctests.py]
            filters: ["!^_"]
            heading_level: 3
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_root_toc_entry: false
            show_source: false
nav:
  - Tour: index.md
  - Guides:
      - building.md
      - training.md
      - objectives.md
      - losses.md
      - recipes.md
      - scaling.md
      - pretraining.md
      - files.md
      - serving.md
      - pretrained.md
      - pipelines.md
      - serving-text.md
      - fine-tuning.md
      - generation.md
      - streaming.md
      - pytorch.md
      - sklearn.md
      - debugging.md
  - errors.md
  - coming-from.md
  - performance.md
  - Reference:
      - reference/core.md
      - reference/layers.md
      - reference/functional.md
      - reference/initializers.md
      - reference/losses.md
      - reference/metrics.md
      - reference/transforms.md
      - reference/callbacks.md
      - reference/models.md
      - reference/sklearn.md
      - format.md
  - architecture.md
