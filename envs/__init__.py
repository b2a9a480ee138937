"""The tasks. Nothing here imports torch, so a simulator can live in its own Python environment."""

from pkgutil import extend_path

# `envs` is a common name: keep the modules in a user's own folder of that name importable.
__path__ = extend_path(__path__, __name__)

CONTROL_TASKS = {
    "TwoGoals-v0": "envs.two_goals:TwoGoals",
    "Dots-v0": "envs.dots:Dots",
    "PushT-v0": "envs.pusht:PushT",
    "PushTPixels-v0": "envs.pusht:PushTPixels",
    "CartPoleNoVel-v0": "envs.cartpole_no_vel:make",
    "Quadruped-v0": "envs.quadruped:make",
    "Lift-v0": "envs.robomimic:Lift",
    "Can-v0": "envs.robomimic:Can",
    "Square-v0": "envs.robomimic:Square",
    "libero_spatial-v0": "envs.libero:Spatial",
    "libero_object-v0": "envs.libero:Object",
    "libero_goal-v0": "envs.libero:Goal",
    "libero_10-v0": "envs.libero:Ten",
    "libero_90-v0": "envs.libero:Ninety",
}
LANGUAGE_TASKS = {
    "compare": "envs.compare:Compare",
    "pick_tool": "envs.pick_tool:PickTool",
    "code": "envs.agents.code:Code",
    "search": "envs.agents.search:Search",
    "retrieve": "envs.agents.retrieve:Retrieve",
    "vlm_qa": "envs.agents.vlm_qa:VlmQa",
    "gui": "envs.agents.gui:Gui",
    "webshop": "envs.agents.webshop:WebShop",
    "scienceworld": "envs.agents.scienceworld:ScienceWorld",
    "alfworld": "envs.agents.alfworld:AlfWorld",
    "miniwob": "envs.agents.miniwob:MiniWob",
    "reasoning_gym": "envs.reasoning:ReasoningGym",
    "openenv": "envs.open_env:OpenEnv",
}
