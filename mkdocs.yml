site_name: pathkernel
site_description: Which training examples made your PyTorch model do what it did
strict: true
theme:
  name: readthedocs
  highlightjs: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            members_order: source
nav:
  - index.md
  - How to:
      - recording.md
      - recipes.md
      - explaining.md
      - indexing.md
      - audit.md
      - reports.md
      - kernels.md
      - uncertainty.md
      - commands.md
      - sklearn.md
      - transformers.md
      - lightning.md
  - gallery.md
  - Reference:
      - api.md
      - method.md
      - format.md
      - limits.md
      - architecture.md
      - comparison.md
  - benchmarks.md
