"""A Furuta pendulum, as an example of your own robot on the fast path: docs/robots.md."""

from typing import Any

from envs.robot import Robot


class Furuta(Robot):
    """Swing the pole up and balance it, without turning the arm into its end stops."""

    xml = "furuta.xml"
    frame_skip = 4
    max_episode_steps = 250
    arm_limit = 2.5  # radians; --env-kwargs can replace any such attribute

    def start(self, random: Any) -> dict[str, Any]:
        return {"qpos": random.uniform(-0.3, 0.3, 2), "qvel": 0.1 * random.normal(2)}

    def observe(self) -> Any:
        xp, arm, pole = self.xp, self.data.qpos[:, :1], self.data.qpos[:, 1:]
        return xp.concatenate([arm, xp.cos(pole), xp.sin(pole), self.data.qvel], axis=1)

    def height(self) -> Any:
        """0 with the pole hanging, and 1 with it upright."""
        return (1 - self.xp.cos(self.data.qpos[:, 1])) / 2

    def reward(self, action: Any) -> Any:
        calm = 1 + self.xp.exp(-0.02 * self.data.qvel[:, 1] ** 2)
        return self.height() * calm / 2 - 0.01 * action[:, 0] ** 2

    def terminated(self) -> Any:
        return abs(self.data.qpos[:, 0]) > self.arm_limit

    def metrics(self, action: Any) -> dict[str, Any]:
        return {"height": self.height(), "success": self.height() > 0.99}
