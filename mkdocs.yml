site_name: jsparse
theme: readthedocs
strict: true
site_dir: build/manual
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_missing_types: false
nav:
  - Getting started:
      - install.md
      - index.md
      - moving.md
  - Embedding tables:
      - lookups.md
      - keys.md
      - layers.md
      - gradients.md
      - optimisers.md
      - tables.md
      - serving.md
  - Graphs, matrices and data:
      - graphs.md
      - tensors.md
      - linear-algebra.md
      - files.md
  - Looking things up:
      - troubleshooting.md
      - other-libraries.md
      - examples.md
      - hardware.md
      - benchmarks.md
      - reference.md
      - releases.md
  - For maintainers:
      - architecture.md
      - new-jax.md
