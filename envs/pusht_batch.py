"""Many Push-T worlds in one call: gym-pusht's bodies and physics, without its Python."""

import functools
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import pygame
import pymunk
from gym_pusht.envs import PushTEnv
from gym_pusht.envs.pymunk_override import DrawOptions, SpaceDebugColor
from pymunk._chipmunk_cffi import lib as chipmunk  # pymunk's wrappers cost more than the physics

from envs import pusht_rules as rules
from envs.pusht_rules import GOAL, GOAL_ANGLE, pairs, points
from shared.vector_env import Simulator, Step

WALLS = [((5, 506), (5, 5)), ((5, 5), (506, 5)), ((506, 5), (506, 506)), ((5, 506), (506, 506))]
# The T is two rectangles. Their corners run anticlockwise, from the one with the least x and y.
CORNERS = np.array([[-60, 60, 60 + 30j, -60 + 30j], [-15 + 30j, 15 + 30j, 15 + 120j, -15 + 120j]])
AREA = 120 * 30 + 30 * 90


def share_inside(corners: np.ndarray) -> np.ndarray:
    """How much of each edge lies within a T at the origin. [N, 2, 4] -> [N, 2, 4]"""
    start, way = corners[..., None], (np.roll(corners, -1, axis=-1) - corners)[..., None]
    enters, leaves = 0.0, 1.0
    for part in (np.real, np.imag):  # when it crosses each rectangle's two sides on that axis
        low, high = (part(CORNERS[:, k] - start) / part(way) for k in (0, 2))
        enters = np.maximum(enters, np.minimum(low, high))
        leaves = np.minimum(leaves, np.maximum(low, high))
    return np.maximum(leaves - enters, 0).sum(axis=-1)


def coverage(state: np.ndarray) -> np.ndarray:
    """The share of the goal that each block covers.

    The overlap's outline is made of each T's edges inside the other. By the shoelace formula, its
    area is the sum of the triangles between those pieces and the origin.
    """
    turn = np.exp(1j * (state[:, 4, None, None] - GOAL_ANGLE + 1e-10))  # no edges quite parallel
    shift = (points(state[:, 2:4])[:, None, None] - GOAL) * np.exp(-1j * GOAL_ANGLE)
    block, goal_seen_from_block = CORNERS * turn + shift, (CORNERS - shift) / turn

    def triangles(corners: np.ndarray) -> np.ndarray:
        return (corners.conj() * np.roll(corners, -1, axis=-1)).imag / 2

    pieces = share_inside(block) * triangles(block)
    pieces += share_inside(goal_seen_from_block) * triangles(CORNERS)
    return pieces.sum(axis=(1, 2)) / AREA


class World:
    def __init__(self, random: np.random.Generator) -> None:
        """Built and placed in gym-pusht's order, from the same random numbers."""
        self.space = space = pymunk.Space()
        space.damping = 0
        space.add(*(PushTEnv.add_segment(space, *ends, 2) for ends in WALLS))
        self.pusher = PushTEnv.add_circle(space, (256, 400), 15)
        self.block, _ = PushTEnv.add_tee(space, (256, 300), 0)
        self.pusher.position = [float(random.integers(50, 450)) for _ in "xy"]
        self.block.position = [float(random.integers(100, 400)) for _ in "xy"]
        self.block.angle = random.uniform(-np.pi, np.pi)
        space.step(0.01)

    def step(self, velocities: list[list[float]]) -> None:
        space, pusher = self.space._space, self.pusher._body
        for velocity in velocities:
            chipmunk.cpBodySetVelocity(pusher, velocity)
            chipmunk.cpSpaceStep(space, 0.01)

    def state(self) -> tuple[float, ...]:
        pusher, block = (chipmunk.cpBodyGetPosition(x._body) for x in (self.pusher, self.block))
        return pusher.x, pusher.y, block.x, block.y, self.block.angle % (2 * np.pi)


class PushTBatch(Simulator):
    route = "batched Push-T"

    def __init__(self, worlds: int, time_limit: int, info_keys: Sequence[str]) -> None:
        self.num_envs, self.time_limit, self.info_keys = worlds, time_limit, info_keys
        self.worlds: list[Any] = [None] * worlds
        self.state, self.velocity = np.zeros((worlds, rules.STATE_SIZE)), np.zeros((worlds, 2))
        self.elapsed, self.best = np.zeros(worlds, int), np.zeros(worlds)

    def observe(self) -> Any:
        return rules.features(self.state, self.velocity)

    def targets(self, actions: np.ndarray) -> np.ndarray:
        return rules.targets(self.state[:, :2], actions, self.state[:, 4])

    def reset(self, seeds: list[int]) -> Any:
        self.randoms = [np.random.default_rng(seed) for seed in seeds]
        return self.restart(np.arange(len(seeds)))

    def restart(self, ids: np.ndarray) -> Any:
        for i in ids:
            self.worlds[i] = World(self.randoms[i])
            self.state[i] = self.worlds[i].state()
        self.velocity[ids] = self.elapsed[ids] = self.best[ids] = 0
        return self.observe()

    def step(self, actions: np.ndarray, paused: np.ndarray) -> Step:
        moving, target = ~paused, self.targets(actions)
        path = np.stack(rules.pusher_velocities(self.state[:, :2], self.velocity, target), axis=1)
        for i in moving.nonzero()[0]:
            self.worlds[i].step(path[i].tolist())
            self.state[i] = self.worlds[i].state()
        self.velocity[moving] = path[moving, -1]
        self.elapsed += moving

        covered = coverage(self.state)
        self.best[moving] = np.maximum(self.best, (covered / rules.BAR).clip(0, 1))[moving]
        success, late = moving & (covered > rules.BAR), self.elapsed >= self.time_limit
        ended = success | late
        info = {
            "success": success,
            "coverage": covered,
            "score": np.where(ended, self.best, np.nan),
        }
        numbers = np.full((len(paused), len(self.info_keys)), np.nan)
        for k, key in enumerate(self.info_keys):
            numbers[:, k] = np.where(moving, info.get(key, np.nan), np.nan)

        next_obs = self.observe()
        obs = self.restart(ended.nonzero()[0]) if ended.any() else next_obs
        reward = np.where(moving, rules.reward_for(covered), 0)
        return Step(
            next_obs, reward, success, late, np.where(moving, success, np.nan), obs, numbers
        )


class Canvas:
    """Draws as gym-pusht does, with its brushes, but keeps the background and marks no contacts."""

    def __init__(self) -> None:
        task = PushTEnv()
        task.reset(seed=0)
        shapes = [*task.agent.shapes, *task.block.shapes, *task.space.static_body.shapes]
        self.blue, self.grey, self.wall = (SpaceDebugColor(*shapes[i].color) for i in (0, 1, -1))
        task.space.remove(*task.agent.shapes, *task.block.shapes)
        empty = pygame.image.tobytes(task._draw(), "RGBX")
        self.background = np.frombuffer(empty, np.uint8).reshape(512, 512, 4)
        self.pixels = self.background.copy()
        self.brush = DrawOptions(pygame.image.frombuffer(self.pixels.data, (512, 512), "RGBX"))

    def draw(self, state: np.ndarray) -> np.ndarray:
        """[N, 5] -> [N, 96, 96, 3]"""
        images = np.empty((len(state), 96, 96, 3), np.uint8)
        turn, shift = np.exp(1j * state[:, 4, None, None]), points(state[:, None, None, 2:4])
        blocks = pairs(CORNERS * turn + shift)
        outlines = np.hstack([blocks.reshape(-1, 8, 2), state[:, None, :2]])
        # The pusher and the block lie in this box, so the rest of the background stays clean.
        boxes = np.hstack([outlines.min(1) - 17, outlines.max(1) + 18]).clip(0, 512).astype(int)
        for i, (left, top, right, bottom) in enumerate(boxes.tolist()):
            for rectangle in blocks[i].tolist():
                self.brush.draw_polygon(rectangle, 0, self.grey, self.grey)
            self.brush.draw_circle(state[i, :2].tolist(), 0, 15, self.blue, self.blue)
            for ends in WALLS if min(left, top) < 9 or max(right, bottom) > 503 else ():
                self.brush.draw_fat_segment(*ends, 2, self.wall, self.wall)
            cv2.cvtColor(cv2.resize(self.pixels, (96, 96)), cv2.COLOR_RGBA2RGB, dst=images[i])
            self.pixels[top:bottom, left:right] = self.background[top:bottom, left:right]
        return images


canvas = functools.cache(Canvas)


class PixelBatch(PushTBatch):
    """Its steps give each world's state in the place of its picture, which `drawn` makes."""

    def __init__(self, worlds: int, time_limit: int, info_keys: Sequence[str]) -> None:
        super().__init__(worlds, time_limit, info_keys)
        self.shown = np.full_like(self.state, np.nan)  # the states of the latest `images`
        self.images = np.zeros((worlds, 96, 96, 3), np.uint8)

    def observe(self) -> Any:
        pusher = np.hstack([self.state[:, :2], self.velocity])
        return {"pixels": self.state.copy(), "pusher": pusher}

    def targets(self, actions: np.ndarray) -> np.ndarray:
        return rules.targets(self.state[:, :2], actions, 0)

    def drawn(self, obs: Any) -> Any:
        changed = (obs["pixels"] != self.shown).any(axis=1)
        self.shown, self.images = obs["pixels"], self.images.copy()
        self.images[changed] = canvas().draw(self.shown[changed].astype(np.float64))
        return obs | {"pixels": self.images}
