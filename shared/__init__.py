"""Plumbing that the scripts share. Copy this folder along with a script."""
