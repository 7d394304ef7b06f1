site_name: tlreid_ext
site_description: Person re-identification for torchreid
site_dir: build/site
use_directory_urls: false  # so that the site opens from disk, without a server
exclude_docs: hooks.py
hooks: [docs/hooks.py]

theme:
  name: readthedocs
  highlightjs: false  # it loads from a CDN; Pygments highlights at build time instead

nav:
  - Overview: index.md
  - Getting started:
      - Train and evaluate: start-research.md
      - Use one part in your project: start-integration.md
      - Search your own cameras: start-cameras.md
  - Guides:
      - Images and labels: data.md
      - Crops from video: crops.md
      - Masks: masks.md
      - Weights: weights.md
      - Training: training.md
      - Clustering and adapting: adaptation.md
      - Re-ranking: reranking.md
      - Evaluation protocols: protocols.md
      - Pages: pages.md
      - Search: search.md
      - Trackers and ONNX: trackers.md
      - Large galleries: scaling.md
      - torchreid projects: torchreid.md
      - Extending: extending.md
  - Methods:
      - The paper: method.md
      - bar-plus: bar-plus.md
      - Metrics: metrics.md
  - Measurements:
      - Results: results.md
      - Speed: speed.md
  - Reference:
      - Commands: commands.md
      - Config keys: config.md
      - Python API: api.md
      - Outputs and the cache: outputs.md
      - Formats and limits: formats.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
            filters: ["!^_", "^__(call|len|array)__$"]
