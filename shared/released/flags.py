"""Flags, as they stand for a script or a run folder of version 1."""

# What such a run did where its config.json has no such flag.
IMPLIED = {"depth": 2, "ema_decay": 0.0, "holdout": 0.0, "whole_chunk": False, "weight_decay": 0.0}
IMPLIED |= {"refresh_advantages": False, "bound_coef": 0.0, "exploration": 0.0}
IMPLIED |= {"relative_ratio": False, "advantage_shift": 0.0}

# What a flag's declaration now says. Such a script declares none of it.
PER_CALL = {"run_dir", "resume", "eval", "video", "save_demos"}
PATHS = {"model", "data", "eval_data", "demos", "normalization", "tokenizer"}
TELLING = {"lr", "critic_lr", "total_steps", "iterations", "model", "data", "demos"}
ADJUSTABLE = PER_CALL | PATHS | TELLING
ADJUSTABLE |= {"device", "threads", "precision", "compile", "fast_path", "wandb_project"}
ADJUSTABLE |= {"eval_episodes", "eval_every", "greedy", "checkpoint_every", "skip_zero_gradients"}
ADJUSTABLE |= {"micro_batch_size", "micro_batch_tokens", "activation_checkpointing"}
ADJUSTABLE |= {"sample_batch_size", "concurrent_envs", "env_workers", "env_servers", "env_retries"}
ADJUSTABLE |= {"host", "port", "env_timeout", "episode_timeout", "client_wait"}
MARKED = {"adjustable": ADJUSTABLE, "per call": PER_CALL, "path": PATHS}
