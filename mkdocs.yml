site_name: plainrl
use_directory_urls: false  # so that the built site also works from a file
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: source/
nav:
  - Start here: [index.md, start.md, runs.md, modify.md, architecture.md]
  - The algorithms: [ppo.md, ppo_pixels.md, ppo_recurrent.md, ppo_asymmetric.md, fpo.md, dppo.md, clone.md, dppo_pixels.md, pi05.md, grpo.md, reinforce_pp.md, ppo_llm.md, distill_llm.md, clone_llm.md]
  - Reference:
      - Control: [environments.md, robots.md, quadruped.md, simulators.md, remote.md, demonstrations.md, pusht.md, robomimic.md]
      - Language: [language_tasks.md, rewards.md, tools.md, inspecting.md, language_models.md, sampling.md, env_servers.md, agents.md, agent_environments.md]
      - limits.md
      - gpu_check.md
      - benchmarks.md
      - Coverage: coverage.html
