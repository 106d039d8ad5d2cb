site_name: acp-bridge
strict: true
use_directory_urls: false # The pages then work from a folder, with no server.
extra_css: [style.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The built pages then ask no other site for anything.
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - attr_list # for the anchors that aliases in signatures link to
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - autorefs # Named here, it also reads the anchors that are written in Markdown.
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            extensions: [.ci/plain_fields.py]
            filters: ["!^_", "!^model_config$"]
            group_by_category: false
            line_length: 80
            members_order: source
            merge_init_into_class: false
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
            unwrap_annotated: true

nav:
  - Home: index.md
  - quickstart.md
  - concepts.md
  - Guides:
      - guides/models.md
      - guides/edit-safely.md
      - guides/review-in-ci.md
      - guides/sessions.md
      - guides/editors.md
      - guides/runtime.md
      - guides/server.md
      - guides/replicas.md
      - guides/testing.md
      - guides/add-an-agent.md
  - Agents:
      - agents/index.md
      - agents/claude.md
      - agents/codex.md
      - agents/gemini.md
      - agents/opencode.md
      - agents/copilot.md
      - agents/qwen.md
      - agents/kimi.md
  - Python reference:
      - reference/python.md
      - reference/python-bridge.md
      - reference/python-session.md
      - reference/python-sync.md
      - reference/python-inputs.md
      - reference/python-results.md
      - reference/python-events.md
      - reference/python-entries.md
      - reference/python-asgi.md
      - reference/python-testing.md
  - Reference:
      - reference/cli.md
      - reference/json-rpc.md
      - reference/http.md
      - reference/errors.md
      - reference/log.md
      - reference/sandbox.md
      - reference/folders.md
      - reference/gateway.md
      - reference/variables.md
      - reference/limits.md
      - reference/agents.md
      - reference/traits.md
      - reference/conformance.md
      - reference/fakes.md
      - reference/storage.md
      - reference/checkpoints.md
      - reference/postgres.md
      - reference/spans.md
      - reference/performance.md
