"""For each module of version 1, where its names are today: "module" or "module:new_name".

"*" stands for all the other names that it has lost.
"""

import importlib
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType


def at(home: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), home)


MOVED: dict[str, dict[str, str]] = {
    "buffers": at("gaps", "close_gaps"),
    "checkpoints": at("resuming", "load_checkpoint restore")
    | at("released.control", "is_finite save_checkpoint"),
    "config": at("resuming", "open_config read_config same_env check_unchanged")
    | at("released.flags", "PER_CALL ADJUSTABLE")
    | at("flags", "is_remote"),
    "demos": at("released.control", "DemoSet"),
    "hardware": at("released.control", "setup"),
    "plot": at("released.flags", "TELLING"),
    "pretrained": at("init_from", "*"),
    "run": at("resuming", "check_unused")
    | at("released.control", "new_folder")
    | {"save_checkpoint": "run:write_checkpoint"},
    "routes": at("copies", "MAX_PROCESSES PIPE_SECONDS WORKER_START_SECONDS workers_pay_off")
    | at("simulators", "EVAL_TIME_LIMIT"),
    "simulators": at("workers", "work Workers") | at("vector_env", "Simulator"),
    "pi05.run": at("pi05.evaluation", "evaluate")
    | at("pi05.robots", "LOSS_GROWTH CLIPPED_SHARE")
    | at("released.pi05", "*"),
    "language.answers": at("text_envs.rewards", "*")
    | at("text_envs.rows", "right_answers")
    | at("released.answers", "BOXED final_answer"),
    "language.cache": at("released.sampling", "*"),
    "language.chat": at("language.template", "REPLY"),
    "language.classes": at("text_envs.tasks", "*"),
    "language.data_task": at("text_envs.table_env", "*")
    | at("text_envs.rows", "PROMPT_COLUMNS attach")
    | {"DataTask": "text_envs.table_env:TableEnv"},
    "language.demo": at("released.language", "showing_info"),
    "language.faults": at("language.reports", "COUNTS summary")
    | at("logs", "warn")
    | at("released.scheduling", "*"),
    "language.instance": at("text_envs.contract", "*")
    | {"own_words": "text_envs.contract:explain", "Instance": "text_envs.contract:CheckedEnv"},
    "language.loading": at(
        "language.large_models",
        "decoder_layers add_lora narrow_frozen_weights checkpoint_activations recomputed shard",
    ),
    "language.messages": at("text_envs.messages", "*"),
    "language.pool": at("text_envs.threads", "*")
    | {"Slot": "text_envs.threads:EnvThread", "Pool": "text_envs.workers:WorkerPool"},
    "language.ranks": at("ranks", "*")
    | at("released.control", "setup")
    | at("language.weights", "for_saving shaped_like"),
    "language.rollouts": at("language.envs", "*") | at("released.language", "TextEnvs last_error"),
    "language.run": at("released.language", "*"),
    "language.sampler": at("released.sampling", "Sampler"),
    "language.scheduler": at("text_envs.scheduler", "BACK_OFF TICK")
    | at("released.scheduling", "*"),
    "language.served": at("text_envs.workers", "*") | {"Served": "text_envs.workers:WorkerEnv"},
    "language.servers": at("text_envs.servers", "*"),
    "language.tables": at("text_envs.tables", "*"),
    "language.tasks": at("language.envs", "EVAL_PROBLEMS")
    | at("text_envs.tasks", "Problems")
    | at("language.problems", "find_problems")
    | at("released.language", "*"),
    "language.turns": at("released.scheduling", "*"),
}


def find(module: str, name: str) -> tuple[ModuleType, str] | None:
    """Today's module and name for an old one."""
    table = MOVED.get(module.removeprefix("shared."), {})
    if not (place := table.get(name) or table.get("*")):
        return None
    home, _, renamed = place.partition(":")
    return importlib.import_module(f"shared.{home}"), renamed or name


class GoneModule(Loader):
    def exec_module(self, module: ModuleType) -> None:
        """It holds nothing but the list for `import *`."""
        names = set(MOVED[module.__name__.removeprefix("shared.")]) - {"*"}
        if found := find(module.__name__, "*"):
            names |= {name for name in vars(found[0]) if not name.startswith("_")}
        vars(module)["__all__"] = sorted(names)


def spec_of_gone_module(name: str) -> ModuleSpec | None:
    return ModuleSpec(name, GoneModule()) if name.removeprefix("shared.") in MOVED else None
