"""A four-legged robot that follows velocity commands: the worked example of docs/quadruped.md.

Another model fits if its first body is a free trunk, each of its 12 other joints has a position
actuator, its keyframe `home` is a standing pose, and `feet` names its four foot geoms.
"""

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from envs.robot import Robot


def often_extreme(random: Any, low: float, high: float, size: int) -> Any:
    """Half of these draws lie at an end of the range, since that is where a robot falls."""
    return low + (high - low) * random.uniform(-0.5, 1.5, size).clip(0, 1)


class Quadruped(Robot):
    xml = "quadruped.xml"
    feet = ("FR", "FL", "RR", "RL")
    frame_skip = 4
    max_episode_steps = 500
    action_space = Box(-1, 1, (12,))
    history_length = 3
    reach = 0.7  # radians from the standing pose, at an action of 1
    fastest = (1.0, 0.6, 1.2)  # commands: forward and sideways in m/s, turning in rad/s
    masses = (0.7, 1.5)  # of the trunk, as factors
    frictions = (0.4, 1.2)
    gains = (0.85, 1.15)  # of the servos, as factors
    push = 1.0  # m/s, at most, along each axis of the floor
    push_every = 1.5  # seconds, on average
    privileged = True
    level = 0.0
    # Rows that `start` gives.
    drawn: Any
    command: Any
    last_action: Any
    air_time: Any

    def curriculum(self, progress: float) -> None:
        """The pushes grow while the robot finds its gait."""
        self.level = min(1.0, 3 * progress)

    def start(self, random: Any) -> dict[str, Any]:
        model, xp, array = self.model, self.xp, self.array
        ranges = self.masses, self.frictions, self.gains
        mass, friction, gain = (often_extreme(random, low, high, 1) for low, high in ranges)
        factors = xp.where(array(np.arange(model.nbody) == 1), mass, 1.0)
        jitter = random.uniform(-0.15, 0.15, model.nq) * array(np.arange(model.nq) >= 7)
        sliding = array([True, False, False])
        return {
            "qpos": array(model.key("home").qpos) + jitter,
            "body_mass": array(model.body_mass) * factors,
            "body_inertia": array(model.body_inertia) * factors[..., None],
            # A contact takes the larger friction of its two geoms, so the floor's changes too.
            "geom_friction": xp.where(sliding, friction[..., None], array(model.geom_friction)),
            "actuator_gainprm": array(model.actuator_gainprm) * gain[..., None],
            "actuator_biasprm": array(model.actuator_biasprm) * gain[..., None],
            "drawn": xp.concatenate([mass, friction, gain], axis=1),
            "command": self.draw_command(random),
            "last_action": np.zeros((1, model.nu)),
            "air_time": np.zeros((1, 4)),
        }

    def draw_command(self, random: Any) -> Any:
        """Each part is zero a third of the time, so the robot also walks straight and stands."""
        is_given = random.uniform(0, 1, 3) > 1 / 3
        return random.uniform(-1, 1, 3) * self.array(self.fastest) * is_given

    def in_trunk_frame(self, vector: Any) -> Any:
        """Rotates by the inverse of the trunk's quaternion."""
        w, axis, cross = self.qpos[:, 3:4], self.qpos[:, 4:7], self.xp.linalg.cross
        twist = 2 * cross(axis, vector)
        return vector - w * twist + cross(axis, twist)

    def gravity(self) -> Any:
        return self.in_trunk_frame(self.array([[0.0, 0.0, -1.0]]))

    def pose(self) -> Any:
        return self.qpos[:, 7:] - self.array(self.model.key("home").qpos[7:])

    def foot_heights(self) -> Any:
        ids = [self.model.geom(name).id for name in self.feet]
        radii = self.array(self.model.geom_size[ids, 0])
        return self.data.geom_xpos[:, self.array(ids), 2] - radii

    def observe(self) -> Any:
        sensed = {  # each with the most that its noise adds
            "gyro": (self.qvel[:, 3:6], 0.1),
            "gravity": (self.gravity(), 0.03),
            "joint_offsets": (self.pose(), 0.01),
            "joint_velocities": (self.qvel[:, 6:], 0.5),
        }
        known = {"command": self.command, "last_action": self.last_action}
        policy = {
            name: x + self.random.uniform(-noise, noise, x.shape[1])
            for name, (x, noise) in sensed.items()
        } | known
        hidden = {"velocity": self.in_trunk_frame(self.qvel[:, :3]), "height": self.qpos[:, 2:3]}
        hidden |= {"feet": self.foot_heights(), "air_time": self.air_time, "drawn": self.drawn}
        critic = {name: x for name, (x, _) in sensed.items()} | known | hidden
        return {"policy": policy, "critic": critic} if self.privileged else policy

    def control(self, action: Any) -> Any:
        return self.array(self.model.key("home").ctrl) + self.reach * action

    def reward(self, action: Any) -> Any:
        xp, velocity, gyro = self.xp, self.in_trunk_frame(self.qvel[:, :3]), self.qvel[:, 3:6]

        def squares(x: Any) -> Any:
            return xp.square(x).sum(axis=1)

        change, self.last_action = action - self.last_action, action
        down, should_move = self.foot_heights() < 0.003, squares(self.command) > 0.01
        landing = down & (self.air_time > 0)
        # A step earns if its foot was in the air for over 0.15 s, and otherwise costs.
        strides = (landing * (self.air_time.clip(0, 0.3) - 0.15)).sum(axis=1)
        self.air_time = (self.air_time + self.dt) * ~down
        miss = squares(velocity[:, :2] - self.command[:, :2]) ** 0.5
        sag = self.qpos[:, 2] - self.model.key("home").qpos[2].item()
        return {
            "velocity": 1.5 * xp.exp(-miss / 0.4),
            "turning": 0.8 * xp.exp(-abs(gyro[:, 2] - self.command[:, 2]) / 0.6),
            "strides": 4.0 * strides * should_move,
            "idle_feet": -0.5 * (self.air_time > 0.5).sum(axis=1),
            "fall": -100.0 * self.terminated(),
            "tilt": -2.5 * squares(self.gravity()[:, :2]),
            "height": -10.0 * sag**2,
            "wobble": -0.02 * squares(gyro[:, :2]) - 0.5 * velocity[:, 2] ** 2,
            "pose": -0.05 * squares(self.pose()),
            "action_rate": -0.04 * squares(change),
        }

    def terminated(self) -> Any:
        has_sunk = self.qpos[:, 2] < 0.4 * self.model.key("home").qpos[2].item()
        return has_sunk | (self.gravity()[:, 2] > -0.5)  # or leans by more than 60 degrees

    def events(self) -> None:
        """Now and then a push, and about every 5 seconds a new command."""
        is_pushed = self.random.uniform(0, 1, 1) < self.dt / self.push_every
        is_told = self.random.uniform(0, 1, 1) < self.dt / 5
        push = often_extreme(self.random, -self.push, self.push, 2)
        self.qvel[:, :2] += is_pushed * self.level * push
        self.command = self.xp.where(is_told, self.draw_command(self.random), self.command)


make = Quadruped.as_gymnasium
