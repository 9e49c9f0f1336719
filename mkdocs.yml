site_name: jaxapply
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
nav:
  - Start here: index.md
  - Large tables:
      - rows.md
      - frameworks.md
      - keras.md
      - catch-up.md
      - warnings.md
      - row-optimizers.md
      - recipes.md
      - everyday.md
      - devices.md
      - jit.md
      - by-hand.md
  - TensorFlow's ops and numbers:
      - tensorflow.md
      - optimizers.md
      - ops.md
      - Ref and function: ref.md
      - converting.md
  - half-precision.md
  - Performance:
      - Getting and measuring speed: performance.md
      - native.md
      - results/cpu-oldest.md
      - results/cpu-newest.md
  - reference.md
  - contributing.md
  - interpreter.md
exclude_docs: |
  mathml.py
  __pycache__
hooks: [docs/mathml.py]
extra_css: [style.css]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            line_length: 90
            show_if_no_docstring: true
            filters: ["!^_", "!^tree_"]
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            members_order: source
