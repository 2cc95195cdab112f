# The documentation site: `mkdocs build` or `mkdocs serve`, with the `docs` extra.
site_name: Trioflow
site_dir: build/site
use_directory_urls: false  # The site can then be read from disk.
hooks: [tools/site_pages.py]  # It chooses the pages, and their order.

strict: true
validation:
  links:
    not_found: warn
    anchors: warn
    absolute_links: warn
    unrecognized_links: warn
not_in_nav: "*"

theme:
  name: readthedocs
  highlightjs: false  # Pygments colours the code, so a page fetches nothing from elsewhere.
extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that GitHub makes, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null  # Docstrings are prose, with no sections.
            filters: public
            group_by_category: false
            inherited_members: true
            members_order: [__all__, source]
            merge_init_into_class: true
            preload_modules: [devices]  # Or the names that scheduler takes from it are left out.
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_members_full_path: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
