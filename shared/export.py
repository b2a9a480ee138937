"""`--eval --export`: a policy as one file, from raw observations to the environment's actions."""

import copy
import inspect
import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shared.errors import import_extra, require
from shared.make_envs import RecordingFlags
from shared.storage.files import atomic_write, check_output


class Exported(nn.Module):
    def __init__(self, args: RecordingFlags, envs: Any, agent: Any) -> None:
        super().__init__()
        self.agent, self.greedy = copy.deepcopy(agent).cpu().requires_grad_(False), args.greedy
        self.action_map = envs.action_map.to("cpu")
        self.replan = getattr(args, "replan", None) or getattr(args, "horizon", 1)
        self.chunked = getattr(args, "horizon", 1) > 1
        self.images: list[str] = getattr(envs, "images", [])
        self.inputs = {"obs": torch.zeros(2, envs.obs_size)}  # examples, by name
        if self.images:
            raw, frames = envs.inner.obs, [envs.stack] if envs.stack > 1 else []
            self.inputs = {
                name: torch.zeros(2, *frames, *raw[name].shape[1:]) for name in self.images
            }
            self.stacked = bool(frames)
            if size := envs.shapes["state"][0]:
                self.inputs["state"] = torch.zeros(2, size)
        if envs.action_mask is not None and "mask" in inspect.signature(agent.act).parameters:
            self.inputs["action_mask"] = torch.ones(2, envs.action_size, dtype=torch.bool)

    def observation(self, given: dict[str, Tensor]) -> Any:
        if not self.images:
            return given["obs"]
        from shared.pixels import channels_first

        obs = {}
        for name in self.images:
            frames = given[name].unbind(1) if self.stacked else [given[name]]
            obs[f"images/{name}"] = torch.cat([channels_first(frame) for frame in frames], dim=1)
        return obs | {"state": given.get("state")}

    def forward(self, *inputs: Tensor) -> Tensor:
        given = dict(zip(self.inputs, inputs, strict=True))
        mask = [given["action_mask"]] if "action_mask" in given else []
        action = self.agent.act(self.observation(given), self.greedy, *mask)
        if action.ndim == 3:  # [B, H, A]
            action = action[:, : self.replan] if self.chunked else action[:, 0]
        return self.action_map(action)


def export(args: RecordingFlags, envs: Any, agent: Any, run_id: str) -> None:
    path, mark = Path(str(args.export)), f"Exported by plainrl from the run {run_id}"
    require(path.suffix.lower() in (".pt2", ".onnx"), f"--export {path} must end in .pt2 or .onnx.")
    check_output(path, "--export", mark)
    policy, batch = Exported(args, envs, agent).eval(), torch.export.Dim("batch")
    examples = tuple(policy.inputs.values())
    shapes = {"inputs": tuple({0: batch} for _ in examples)}
    program = torch.export.export(policy, examples, dynamic_shapes=shapes)
    if path.suffix.lower() == ".pt2":
        torch.export.save(program, content := io.BytesIO(), extra_files={"plainrl": mark})
        data = content.getvalue()
    else:
        import_extra("onnxscript", "onnx")
        names = {"input_names": list(policy.inputs), "output_names": ["action"]}
        onnx: Any = torch.onnx.export(program, verbose=False, **names)  # type: ignore[arg-type]
        onnx.model.doc_string = mark
        data = onnx.model_proto.SerializeToString()
    with atomic_write(path) as file:
        file.write(data)
    inputs = ", ".join(f"{name} {['B', *x.shape[1:]]}" for name, x in policy.inputs.items())
    print(f"Exported the policy to {path}. Its inputs: {inputs.replace(chr(39), '')}")
