"""The agents, one a file, and their helpers. See docs/agents.md."""
