"""The model's side of the language scripts: tokens, sampling and scoring."""
