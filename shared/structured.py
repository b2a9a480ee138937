"""Observations that keep their parts, for a script that asks make_envs for `structured` ones."""

from typing import Any

import numpy as np

from shared.spaces import ObservationMap, is_image, name_of, part_of


class StructuredMap(ObservationMap):
    """Makes an observation a NumPy record, so that a batch of them reads like a dict of arrays.

    A part is named by its keys, as in "cameras/wrist", or "obs" if it is the whole. An image keeps
    its shape and its bytes, and any other part becomes a float32 vector.
    """

    def __init__(self, space: Any) -> None:
        from gymnasium.spaces import flatdim

        super().__init__(space)
        fields = [
            (name_of(path), "u1", x.shape) if is_image(x) else (name_of(path), "f4", (flatdim(x),))
            for path, x in self.parts.items()
        ]
        self.dtype = np.dtype(fields, align=True)

    def __call__(self, obs: Any) -> np.ndarray:
        record = np.empty((), self.dtype)
        for path, space in self.parts.items():
            part = part_of(obs, path)
            record[name_of(path)] = part if is_image(space) else self.flatten(space, part)
        return record
