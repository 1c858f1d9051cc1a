# `./dev docs` builds the manual. It first copies the repository to docs_dir, since pages link to examples and to the README.
site_name: kernel-lens
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
strict: true
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another site.
validation:
  links:
    anchors: warn
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            inherited_members: true
            preload_modules: [kl_core]
            show_root_heading: true
            show_source: false
nav:
  - README.md
  - Guides:
      - docs/tutorial.md
      - docs/dynamic-shapes.md
      - docs/quantised.md
      - docs/drop-in.md
      - docs/weights.md
      - docs/language-models.md
      - docs/serving.md
      - docs/deploy.md
      - docs/cpp.md
      - docs/triton-server.md
      - docs/tensorrt.md
  - Reference:
      - docs/api.md
      - docs/calls.md
      - docs/checking.md
      - docs/reference.md
      - docs/cli.md
      - docs/supported.md
      - docs/optimiser.md
      - docs/performance.md
      - docs/versions.md
      - docs/troubleshooting.md
      - CHANGELOG.md
  - Inside:
      - docs/architecture.md
      - docs/bundle-format.md
      - docs/backends.md
      - CONTRIBUTING.md
