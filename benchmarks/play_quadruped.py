"""An exported Quadruped policy in plain MuJoCo. It imports nothing of plainrl, so copy it freely.

    python benchmarks/play_quadruped.py policy.onnx envs/quadruped.xml

It prints how closely the robot follows commands, and how often it survives conditions 20% outside
those of its training.
"""

import argparse
import itertools
import json
from collections import deque
from collections.abc import Iterator

import mujoco
import numpy as np
import onnxruntime

COMMANDS = {  # forward and sideways in m/s, turning in rad/s
    "forward": (0.8, 0, 0),
    "backward": (-0.8, 0, 0),
    "left": (0, 0.5, 0),
    "right": (0, -0.5, 0),
    "turn left": (0, 0, 1.0),
    "turn right": (0, 0, -1.0),
    "curve": (0.6, 0, 0.6),
    "stand": (0, 0, 0),
}
MASSES, FRICTIONS, PUSH = (0.7 * 0.8, 1.5 * 1.2), (0.4 * 0.8, 1.2 * 1.2), 1.0 * 1.2
SECONDS, SETTLING, PUSH_EVERY = 10, 1, 3


class Player:
    def __init__(self, policy: str, xml: str, mass: float = 1, friction: float = 0.8) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(policy, options)
        self.about = json.loads(self.session.get_modelmeta().custom_metadata_map["metadata"])
        self.rate = round(self.about["control_rate"])
        self.model, self.command = mujoco.MjModel.from_xml_path(xml), np.zeros(3)
        self.data = mujoco.MjData(self.model)
        self.model.body_mass[1] *= mass
        self.model.body_inertia[1] *= mass
        self.model.geom_friction[:, 0] = friction
        mujoco.mj_setConst(self.model, self.data)

    def in_trunk_frame(self, vector: np.ndarray) -> np.ndarray:
        rotation = np.zeros(9)
        mujoco.mju_quat2Mat(rotation, self.data.qpos[3:7])
        return vector @ rotation.reshape(3, 3)

    def steps(self, rng: np.random.Generator) -> Iterator[int]:
        """Follow `command` from a standing start, and yield after each step, until a fall."""
        model, data, home = self.model, self.data, self.model.key("home")
        mujoco.mj_resetDataKeyframe(model, data, home.id)
        data.qpos[7:] += rng.uniform(-0.1, 0.1, model.nu)
        history: deque[np.ndarray] = deque(maxlen=self.about["history_length"])
        action = np.zeros(model.nu)
        for step in itertools.count(1):
            parts = {
                "gyro": data.qvel[3:6],
                "gravity": self.in_trunk_frame(np.array([0, 0, -1])),
                "joint_offsets": data.qpos[7:] - home.qpos[7:],
                "joint_velocities": data.qvel[6:],
                "command": self.command,
                "last_action": action,
            }
            if parts["gravity"][2] > -0.5 or data.qpos[2] < 0.4 * home.qpos[2]:
                return
            frame = np.concatenate([parts[name] for name in self.about["observation"]])
            history.extend([frame] * (1 if history else self.about["history_length"]))
            obs = np.concatenate(history, dtype=np.float32)[None]
            (action,), (data.ctrl[:],) = self.session.run(["action", "ctrl"], {"obs": obs})
            mujoco.mj_step(model, data, round(1 / self.rate / model.opt.timestep))
            yield step


def tracking_errors(player: Player, rng: np.random.Generator) -> tuple[float, float]:
    """The mean distance from the command at each step, once settled. Infinite after a fall."""
    errors = []
    for _ in itertools.islice(player.steps(rng), SECONDS * player.rate):
        velocity, command = player.in_trunk_frame(player.data.qvel[:3]), player.command
        turning = player.data.qvel[5] - command[2]
        errors.append([np.linalg.norm(velocity[:2] - command[:2]), abs(turning)])
    linear, angular = np.mean(errors[SETTLING * player.rate :] or [[np.inf] * 2], axis=0)
    return (linear, angular) if len(errors) == SECONDS * player.rate else (np.inf, np.inf)


def survives(player: Player, rng: np.random.Generator) -> bool:
    """Under a random command, with each push at full strength along both axes."""
    player.command = rng.uniform(-1, 1, 3) * [1.0, 0.6, 1.2]
    for step in player.steps(rng):
        if step % (PUSH_EVERY * player.rate) == SETTLING * player.rate:
            player.data.qvel[:2] += PUSH * rng.choice([-1, 1], 2)
        if step == SECONDS * player.rate:
            return True
    return False


def measure(policy: str, xml: str, episodes: int = 200, seed: int = 0) -> dict:
    rng, player, errors = np.random.default_rng(seed), Player(policy, xml), {}
    for name, command in COMMANDS.items():
        player.command = np.array(command)
        errors[name] = [round(float(x), 3) for x in tracking_errors(player, rng)]
    corners, survival = list(itertools.product(MASSES, FRICTIONS)), {}
    for mass, friction in corners:
        player = Player(policy, xml, mass, friction)
        outcomes = [survives(player, rng) for _ in range(episodes // len(corners))]
        survival[f"mass {mass:.2f}, friction {friction:.2f}"] = float(np.mean(outcomes))
    linear, angular = np.max(list(errors.values()), axis=0).tolist()
    summary = {"linear": linear, "angular": angular, "survival": np.mean(list(survival.values()))}
    return summary | {"by_command": errors, "by_corner": survival}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy")
    parser.add_argument("xml")
    print(json.dumps(measure(**vars(parser.parse_args()))))
