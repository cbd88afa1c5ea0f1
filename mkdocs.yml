site_name: fastkernels
theme:
  name: material
  font: false  # which would come from another host
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [assets/tables.css]
extra:
  polyfills: [assets/iframe-worker.js]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
hooks: [scripts/site_hooks.py]
exclude_docs: requirements.txt
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search:
      separator: '[\s\-,:;!=\[\]()"`/]+|\.(?!\d)'  # so that fk.cka finds cka, and --unknown finds unknown
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            inherited_members: true
            merge_init_into_class: true
            docstring_section_style: list
            heading_level: 3
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_unknown_params: false
              warn_missing_types: false
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/cka-loss.md
      - tutorials/compare-networks.md
      - tutorials/find-a-drift.md
      - tutorials/your-photos.md
  - Kernels: [api.md, analysis.md, statistics.md, performance.md, cuda.md]
  - Few-shot learning: [few-shot.md, heads.md, accuracy.md, methods.md, data.md, training.md, evaluation.md, papers.md]
  - Reference: [reference/fastkernels.md, reference/url_models.md, formats.md, limits.md, CHANGELOG.md]
  - Inside: [derivations.md, architecture.md, development.md]
