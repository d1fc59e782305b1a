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
  - index.md
  - capacity.md
  - tensors.md
  - gradients.md
  - optax.md
  - optimisers.md
  - flax.md
  - explain.md
  - keras.md
  - tables.md
  - keys.md
  - sampling.md
  - sharding.md
  - serving.md
  - input.md
  - graphs.md
  - linear-algebra.md
  - scipy.md
  - tensorflow.md
  - examples.md
  - hardware.md
  - benchmarks.md
  - reference.md
  - architecture.md
