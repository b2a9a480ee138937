"""The environments' side of the language scripts. Nothing here imports torch."""
