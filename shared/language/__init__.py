"""Plumbing for the language scripts. The control scripts never import it."""
