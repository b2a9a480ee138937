"""Small Robots whose right answers can be worked out by hand."""

import mujoco
import numpy as np
from gymnasium.spaces import Box

from envs.robot import Robot

SLIDER = """<mujoco><option timestep="0.01" gravity="0 0 0"/><worldbody><body>
<joint name="x" type="slide" axis="1 0 0"/><geom size=".1" mass="1"/></body></worldbody>
<actuator><motor name="push" joint="x" ctrlrange="-1 1"/></actuator></mujoco>"""
# A ball on a servo's arm, dragged over the floor: every field that may differ by world matters.
DRAGGER = """<mujoco><option timestep="0.005"/><worldbody>
<geom type="plane" size="1 1 1" friction=".5"/><body pos="0 0 .049">
<joint name="j" axis="0 0 1" damping=".02" armature=".01" stiffness=".1" frictionloss=".01"/>
<joint type="slide" axis="0 0 1"/><geom size=".05" pos=".2 0 0" mass="1" friction=".5"/></body>
</worldbody><actuator><position joint="j" kp="3" kv=".1" ctrlrange="-1 1"/></actuator></mujoco>"""
STIFF = """<mujoco><option timestep="0.01"/><worldbody><body><joint name="j" axis="0 1 0"/>
<geom type="capsule" fromto="0 0 0 0 0 .2" size=".01"/></body></worldbody>
<actuator><position joint="j" kp="500" ctrlrange="-1 1"/></actuator></mujoco>"""
BOX = '<body pos="{} 0 .099"><freejoint/><geom type="box" size=".1 .1 .1"/></body>'
BOXES = f"""<mujoco><option solver="PGS"/><worldbody><geom type="plane" size="9 9 1"/>
{"".join(BOX.format(x) for x in range(5))}<body pos="0 3 1"><joint name="j"/><geom size=".1"/>
</body></worldbody><actuator><motor joint="j"/></actuator></mujoco>"""


class Slider(Robot):
    """A mass of 1 kg and a motor of 1 N. A step takes 0.1 s."""

    text, frame_skip, max_episode_steps = SLIDER, 10, 5

    def load_model(self):
        return mujoco.MjModel.from_xml_string(self.text)

    def start(self, random):
        return {}

    def observe(self):
        return self.xp.concatenate([self.qpos, self.qvel], axis=1)

    def reward(self, action):
        return -abs(self.qpos[:, 0])


class Given(Slider):
    rows = None

    def start(self, random):
        return {name: np.array(x) for name, x in self.rows.items()}


class Unstable(Slider):
    """A servo that is too stiff for its time step, unless it starts at rest."""

    text, frame_skip, max_episode_steps = STIFF, 4, 50

    def start(self, random):
        return {"qpos": 3.0 * (random.uniform(0, 1, 1) < 0.5)}

    def control(self, action):
        return 0 * action

    def reward(self, action):
        return {"alive": 1 + 0 * self.qpos[:, 0]}


class Busy(Slider):
    """All that a legged task uses. Its level follows the training, and counts its steps."""

    action_space, history_length = Box(-2, 2, (2,)), 3
    level, taken = 0.0, 0

    def curriculum(self, progress):
        self.level = progress

    def start(self, random):
        mass = random.uniform([0, 1], [0, 3])
        life = random.uniform(1, 7)
        return {"body_mass": mass, "last": 0 * random.normal(2), "life": life, "goal": life * 0}

    def observe(self):
        noisy = self.qpos + 0.1 * self.random.normal(1)
        critic = self.xp.concatenate([self.body_mass[:, 1:], self.data.xpos[:, 1]], axis=1)
        return {"policy": {"position": noisy, "last": self.last}, "critic": critic}

    def control(self, action):
        return (action[:, :1] - action[:, 1:]) / 4

    def reward(self, action):
        self.last, self.taken = action, self.taken + 1
        return {"near": -abs(self.qpos[:, 0] - self.goal), "effort": -0.1 * action[:, 0] ** 2}

    def terminated(self):
        return self.elapsed >= self.life

    def metrics(self, action):
        return {"level": self.level}

    def events(self):
        self.qvel[:] += self.level * self.random.uniform(-1, 1, 1)
        self.goal = self.goal + self.random.uniform(0, 0.1) + self.data.xpos[:, 1, 0]


class Climbing(Slider):
    """A level that the task raises by itself, and pays as its reward."""

    level = 0

    def started(self, worlds):
        self.level += 1

    def reward(self, action):
        return self.level + 0 * self.qpos[:, 0]


class Filtered(Slider):
    """Its control has a memory, and reads the joint, as a PD controller does."""

    action_space, max_episode_steps = Box(-3, 3, (1,)), 20

    def start(self, random):
        return {"qpos": random.uniform(-1, 1, 1), "target": random.uniform(-1, 1, 1)}

    def control(self, action):
        self.target = 0.5 * self.target + 0.5 * action
        return (self.target - self.data.qpos - 0.5 * self.qvel).clip(-1, 1)


class Noisy(Slider):
    def control(self, action):
        return action + self.random.normal(1)


class Counting(Slider):
    calls = 0

    def control(self, action):
        self.calls += 1
        return action + 0.01 * self.calls


class InPlace(Filtered):
    def control(self, action):
        self.target += 0.5 * (action - self.target)
        return (self.target - self.data.qpos - 0.5 * self.qvel).clip(-1, 1)


class Delayed(Slider):
    """Its control reads an attribute that `start` does not give."""

    def started(self, worlds):
        self.before = 0 * self.qpos

    def control(self, action):
        return self.before

    def reward(self, action):
        self.before = action + 0.5
        return super().reward(action)


class Staged(Slider):
    """Its curriculum sets a dict of the class, a word and the time limit. It keeps a view too."""

    ranges, stage = {"spread": [0.0]}, "easy"

    def __init__(self, *given, **options):
        super().__init__(*given, **options)
        self.view = self.data.qpos[:, 0]

    def curriculum(self, progress):
        self.ranges["spread"][0], self.stage = progress, "hard" if progress else "easy"
        self.max_episode_steps = 2 + 4 * progress

    def metrics(self, action):
        gap = abs(vars(self).get("view", self.qpos[:, 0]) - self.qpos[:, 0])
        return {
            "spread": self.ranges["spread"][0],
            "hard": 1.0 * (self.stage == "hard"),
            "gap": gap,
        }
