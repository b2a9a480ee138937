"""Plumbing that the scripts share. Copy this folder along with a script.

The files here are what scripts import. docs/architecture.md says where each change goes.

storage/      a run's files: checkpoints, resuming, logs
simulators/   what stands under VectorEnv: Gymnasium, workers, batched simulators, Warp
formats/      demonstration files, exported policies, video
remote/       env clients and their wire
language/     a language script's model, sampler and episodes
text_envs/    its environments, data and rewards, without torch
pi05/         the pi0.5 scripts' model
"""
