"""`--eval --export`: the whole policy as one file, which is checked before it is written."""

import copy
import inspect
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shared.errors import UserError, describe, import_extra, require, say
from shared.simulators.spaces import as_seen
from shared.storage.files import atomic_write, check_output

CHECKED_STEPS = 50
CONTROL_RULE = (
    "A Robot's control must use self.xp and self.array, and may read only qpos, qvel and what "
    "start gives. Pushes and noise go in events."
)
Arrays = dict[str, np.ndarray]


def act(agent: Any, obs: Any, greedy: bool, **known: Any) -> tuple[Tensor, Tensor | None]:
    """The action and the next state. `act` gets those of `mask`, `first` and `state` it names."""
    wanted = inspect.signature(agent.act).parameters
    result = agent.act(obs, greedy, **{k: x for k, x in known.items() if k in wanted})
    return result if "state" in wanted else (result, None)


def first_state(agent: Any, device: torch.device | str) -> Tensor | None:
    has_state = "state" in inspect.signature(agent.act).parameters
    return torch.zeros(1, agent.state_size, device=device) if has_state else None


def as_tensor(values: Any) -> Tensor:
    tensor = values if torch.is_tensor(values) else torch.from_numpy(np.array(values))
    return tensor.float() if tensor.is_floating_point() else tensor


class Exported(nn.Module):
    """`replan` is the actions of a chunk to give, or None for one action without that axis."""

    def __init__(self, envs: Any, agent: Any, greedy: bool, replan: int | None) -> None:
        super().__init__()
        self.agent = copy.deepcopy(agent).cpu().requires_grad_(False).eval()
        self.greedy, self.replan, self.action_map = greedy, replan, envs.action_map.to("cpu")
        self.order = None if envs.order is None else torch.tensor(envs.order)
        self.images: list[str] = getattr(envs, "images", [])
        self.stack, self.gains = getattr(envs, "stack", 1), getattr(envs, "gains", {})
        self.image_size = getattr(envs, "image_size", None)
        self.control: Callable | None = None  # a Robot's
        self.names: list[str] = []  # of the inputs, in order
        self.reads: list[str] = []  # those that are for `control`

    def observation(self, given: dict[str, Tensor]) -> Any:
        if not self.images:
            return given["obs"] if self.order is None else given["obs"][:, self.order]
        obs = {}
        for name in self.images:
            frames = given[name].unbind(1) if self.stack > 1 else [given[name]]
            stacked = torch.cat([as_seen(frame, self.image_size) for frame in frames], dim=1)
            obs[f"images/{name}"] = stacked * self.gains[name]
        return obs | {"state": given.get("state")}

    def outputs(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        obs, mask, state = self.observation(given), given.get("action_mask"), given.get("memory")
        first = torch.zeros(given[self.names[0]].shape[0], dtype=torch.bool)  # a file is never told
        action, state = act(self.agent, obs, self.greedy, mask=mask, state=state, first=first)
        if action.ndim == 3:  # [B, H, A]
            action = action[:, : self.replan] if self.replan else action[:, 0]
        outputs = {"action": self.action_map(action)}
        if self.control:
            actions = outputs["action"].flatten(0, 1) if self.replan else outputs["action"]
            outputs |= self.control(actions, **{name: given[name] for name in self.reads})
            if self.replan:
                outputs["ctrl"] = outputs["ctrl"].unflatten(0, (-1, self.replan))
        return outputs if state is None else outputs | {"next_memory": state}

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        action, *others = self.outputs(dict(zip(self.names, inputs, strict=True))).values()
        return (action, *others) if others else action


class Export:
    """It watches the first steps of the score, and then holds the file to the policy on them."""

    def __init__(self, path: Path, envs: Any, policy: Exported, run_id: str) -> None:
        self.path, self.envs, self.policy = path, envs, policy
        self.mark = f"Exported by plainrl from the run {run_id}"
        self.is_onnx = path.suffix.lower() == ".onnx"
        known = self.is_onnx or path.suffix.lower() == ".pt2"
        require(known, f"--export {path} must end in .pt2 or .onnx.")
        check_output(path, "--export", self.mark)
        self.steps: list[Arrays] = []
        self.task: Any = vars(envs.simulator).get("task", envs)  # a remote one has none
        self.is_robot = hasattr(self.task, "has_control")
        self.controls: list[Any] = []  # what the Robot's own `control` did
        if self.is_robot and self.task.has_control:
            self.find_what_control_reads()
            self.task.record_control(self.controls, CHECKED_STEPS)

    def find_what_control_reads(self) -> None:
        policy, envs, values = self.policy, self.envs, self.task.world_values()
        policy.control = self.task.pure_control(torch, as_tensor)
        refusal = f"{envs.name}'s control cannot be exported"
        wrappers = set(envs.interface.wrappers) - set(envs.interface.reward_wrappers)
        require(not wrappers, f"{refusal}, since {', '.join(wrappers)} may change its actions.")
        while True:
            try:
                given = {name: as_tensor(values[name]) for name in policy.reads}
                policy.control(torch.zeros(1, *envs.action_map.shape), **given)
                break
            except (AttributeError, TypeError, RuntimeError, ValueError) as error:
                if (name := getattr(error, "name", "")) not in values.keys() - policy.reads:
                    raise UserError(f"{refusal} ({describe(error)}).\n{CONTROL_RULE}") from None
                policy.reads.append(name)
        require(not (policy.reads and policy.replan), f"{refusal} for a chunk: it reads the state.")

    def watch(self) -> None:
        """Note the file's inputs for the decision that the policy is about to make."""
        envs, policy = self.envs, self.policy
        if len(self.steps) == CHECKED_STEPS:
            return
        if policy.images:  # a still picture serves as a stack
            given = {name: image.float() for name, image in envs.parts()[0].items()}
            if policy.stack > 1:
                given = {name: torch.stack([x] * policy.stack, 1) for name, x in given.items()}
            given |= {"state": envs.obs["state"]} if envs.shapes["state"][0] else {}
        else:
            given = {"obs": envs.obs if envs.order is None else envs.obs[:, envs.order.argsort()]}
        takes_mask = "mask" in inspect.signature(policy.agent.act).parameters
        if takes_mask and envs.action_mask is not None:
            given["action_mask"] = envs.action_mask
        given |= {name: self.task.world_values()[name] for name in policy.reads}
        self.steps.append({name: as_tensor(x[:1]).cpu().numpy() for name, x in given.items()})

    def convert(self, example: dict[str, Tensor], outputs: list[str]) -> tuple[bytes, Callable]:
        """The file's content, and a function that runs that content."""
        pair = tuple(torch.cat([x, x]) for x in example.values())
        any_batch = {"inputs": ({0: torch.export.Dim("batch")},) * len(pair)}
        program = torch.export.export(copy.deepcopy(self.policy), pair, dynamic_shapes=any_batch)
        about = json.dumps(self.metadata(example, outputs))
        files = {"plainrl": self.mark, "metadata": about}
        torch.export.save(program, content := io.BytesIO(), extra_files=files)
        module = torch.export.load(io.BytesIO(content.getvalue())).module()

        def run_torch(given: dict[str, Tensor]) -> Any:
            return module(*given.values()) if len(outputs) > 1 else [module(*given.values())]

        if not self.is_onnx:
            return content.getvalue(), run_torch
        import_extra("onnxscript", "onnx")
        names: Any = {"input_names": list(example), "output_names": outputs}
        onnx: Any = torch.onnx.export(program, verbose=False, **names)
        onnx.model.doc_string, onnx.model.metadata_props["metadata"] = self.mark, about
        data = onnx.model_proto.SerializeToString()
        session = import_extra("onnxruntime", "onnx").InferenceSession(data)

        def run_onnx(given: dict[str, Tensor]) -> Any:
            return map(torch.tensor, session.run(None, {k: x.numpy() for k, x in given.items()}))

        # ONNX Runtime draws other noise than torch, so there we check what it was converted from.
        return data, run_onnx if self.policy.greedy else run_torch

    def metadata(self, example: dict[str, Tensor], outputs: list[str]) -> dict[str, Any]:
        interface, order, dt = self.envs.interface, self.envs.order, getattr(self.task, "dt", None)
        columns = [name for name, size in interface.observation.items() for _ in range(size)]
        columns = columns if order is None else [columns[i] for i in order.argsort()]
        return {
            "env": self.envs.name,
            "inputs": {name: list(x.shape[1:]) for name, x in example.items()},
            "outputs": outputs,
            "observation": {name: interface.observation[name] for name in dict.fromkeys(columns)},
            "wrappers": interface.wrappers,
            "control_rate": 1 / dt if isinstance(dt, float) else None,
        } | (self.task.describe() if self.is_robot and "critic" not in columns else {})

    def check_control(self) -> None:
        """Cut off from the simulation, it must give what it gave inside it."""
        control: Any = self.policy.control
        for action, values, ctrl in self.controls:
            given = {name: as_tensor(values[name]) for name in self.policy.reads}
            found = control(as_tensor(action), **given)["ctrl"]
            require(
                torch.allclose(found.float(), as_tensor(ctrl), rtol=1e-4, atol=1e-5),
                f"The export's ctrl is not what {self.envs.name} sent.\n{CONTROL_RULE}",
            )

    @torch.no_grad()
    def write(self) -> None:
        policy, memory = self.policy, first_state(self.policy.agent, "cpu")
        start = {} if memory is None else {"memory": memory}
        steps = [{name: torch.tensor(x) for name, x in step.items()} for step in self.steps]
        policy.names = list(example := steps[0] | start)
        outputs = list(copy.deepcopy(policy).outputs(example))
        self.check_control()
        try:
            data, run = self.convert(example, outputs)
        except RuntimeError as error:
            rule = f"\n{CONTROL_RULE}" if policy.control else ""
            why = describe(error)[:300]
            raise UserError(f"The policy cannot be exported ({why}).{rule}") from None

        memories: list[Any] = [start, start]  # the file's, and the policy's
        for t, step in enumerate(steps):
            with torch.random.fork_rng(devices=[]):
                found = dict(zip(outputs, run(step | memories[0]), strict=True))
            expected = policy.outputs(step | memories[1])
            for name, x in expected.items():
                require(
                    torch.allclose(found[name].double(), x.double(), rtol=1e-3, atol=1e-3),
                    f"At step {t}, the export's {name} is not the policy's, so {self.path} is not "
                    "written.\nWhat is remembered from step to step must pass through act's "
                    "`state`, or be an attribute from a Robot's start: see docs/runs.md.",
                )
            memories = [dict.fromkeys(start, x.get("next_memory")) for x in (found, expected)]
        with atomic_write(self.path) as file:
            file.write(data)
        inputs = [f"{k} [B, {', '.join(map(str, x.shape[1:]))}]" for k, x in example.items()]
        say(f"Exported the policy to {self.path}. Its inputs: {', '.join(inputs)}")
        say(f"Its outputs: {', '.join(outputs)}")
        if "state" in example:
            say(f"Its state is, in this order: {', '.join(self.envs.interface.observation)}")
        if yours := [name for name in policy.reads if f"next_{name}" not in outputs]:
            say(f"At each step, give it {', '.join(yours)} as the task would have them.")
        if wrappers := self.envs.interface.wrappers:
            say(f"It acts on the environment as wrapped in {', '.join(wrappers)}.")
