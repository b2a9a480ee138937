"""Many episodes as one row of tokens, in which whatever they begin with in common appears once.

    a b c d        a b c d e f        Each token keeps the position it has in its episode and
    a b e f   ->   0 1 2 3 2 3        attends only to that episode, so the model computes what it
    a b c                             would for separate rows, gradients included.

There is no padding, and no cache that activation checkpointing could drop.
"""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from shared.language.episodes import Episode, Position


class Pack:
    """`paths[e][i]` is the place in `tokens` of episode e's token i."""

    def __init__(self, episodes: Iterable[Episode], drop_last: bool = False) -> None:
        """`drop_last` leaves out each episode's last token, from which nothing is predicted."""
        self.tokens: list[int] = []
        self.positions: list[Position] = []
        self.depths: list[int] = []
        self.images: list[dict[str, Tensor]] = []
        self.paths: list[list[int]] = []
        places: dict[tuple[int, int, int], int] = {}
        for episode in episodes:
            path = [-1]
            for i, token in enumerate(episode.tokens[: -1 if drop_last else None]):
                images = episode.images.get(i)  # different images have the same placeholder tokens
                key = (path[-1], token, id(images))
                if key not in places:
                    places[key] = len(self.tokens)
                    self.tokens.append(token)
                    self.positions.append(episode.positions[i])
                    self.depths.append(i)
                    self.images += [images] if images else []
                path.append(places[key])
            self.paths.append(path[1:])

    def visible(self, device: torch.device) -> Tensor:
        """[L, L]: whether the row's token attends to the column's."""
        member = torch.zeros(len(self.paths), len(self.tokens), device=device)
        for row, path in zip(member, self.paths, strict=True):
            row[path] = 1
        return (member.T @ member > 0).tril()


def split_by_tokens(episodes: list[Episode], rows: list[int], budget: int) -> list[list[int]]:
    """Cut `rows` into runs whose packs hold at most `budget` tokens, or a single episode.

    Episodes with the same prompt stay in one run if they fit.
    """

    def prompt(row: int) -> list[int]:
        episode = episodes[row]
        return episode.tokens[: episode.sampled[0]] if episode.sampled else episode.tokens

    def fits(run: list[int]) -> bool:
        return len(Pack(episodes[row] for row in run).tokens) <= budget

    runs: list[list[int]] = [[]]
    for _, members in itertools.groupby(rows, prompt):
        group = list(members)
        for piece in [group] if fits(group) else [[row] for row in group]:
            if runs[-1] and not fits(runs[-1] + piece):
                runs.append([])
            runs[-1] += piece
    return [run for run in runs if run]


def join_images(images: list[dict[str, Tensor]], device: torch.device) -> dict[str, Tensor]:
    """Several segments' pixel tensors as one batch, padded with zeros as processors pad them."""
    joined = {}
    for name in images[0] if images else ():
        tensors = [inputs[name] for inputs in images]
        shape = [max(sizes) for sizes in zip(*(x.shape[1:] for x in tensors), strict=True)]
        padded = [x.new_zeros(len(x), *shape, device=device) for x in tensors]
        for x, room in zip(tensors, padded, strict=True):
            room[tuple(map(slice, x.shape))] = x
        joined[name] = torch.cat(padded)
    return joined
