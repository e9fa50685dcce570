site_name: policyport
# `make docs` copies the pages, and the files that they link to, so that the links work as plain files too.
docs_dir: build/manual
site_dir: build/site
strict: true
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [tables, pymdownx.superfences, toc]
nav:
  - README.md
  - Start:
      - docs/install.md
      - docs/usage.md
      - docs/facts.md
      - docs/verification.md
      - docs/troubleshooting.md
  - Tutorials:
      - docs/tutorials/tianshou-to-server.md
      - docs/tutorials/tf-agents-to-android.md
      - docs/tutorials/legged-robot-to-c.md
      - docs/tutorials/lerobot-to-c.md
  - Sources:
      - docs/stable-baselines3.md
      - docs/tianshou.md
      - docs/rllib.md
      - docs/d3rlpy.md
      - docs/torchrl.md
      - docs/lerobot.md
      - docs/pytorch.md
      - docs/cleanrl.md
      - docs/robots.md
      - docs/tf-agents.md
      - docs/decision-transformer.md
      - docs/torchscript-onnx.md
  - Around the network:
      - docs/wrappers.md
      - docs/controllers.md
      - docs/control-flow.md
      - docs/chunks.md
  - Targets:
      - docs/engines.md
      - docs/tflite.md
      - docs/savedmodel.md
      - docs/c.md
      - docs/wasm.md
      - docs/precision.md
  - In production:
      - docs/field.md
      - docs/serving.md
      - docs/packaging.md
      - docs/embedded.md
      - docs/game-engines.md
      - docs/hardware.md
      - docs/training.md
  - Reference:
      - docs/contract.md
      - docs/reference/commands.md
      - docs/reference/facts.md
      - docs/reference/api.md
      - docs/reference/findings.md
      - docs/ops.md
      - docs/security.md
      - docs/performance.md
      - CHANGELOG.md
  - Development:
      - CONTRIBUTING.md
      - docs/architecture.md
