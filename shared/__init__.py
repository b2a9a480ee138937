"""Plumbing that the scripts share. Copy this folder along with a script.

docs/architecture.md shows how the parts fit. Read them in this order:

Every script       run.py: the run folder, checkpoints, stopping and resuming
                   flags.py, cli.py: from Args to the command line
A control script   vector_env.py: N environments, stepped together
                   buffers.py, normalizers.py: what a rollout is kept in, and scaled by
                   make_envs.py: from --env to a VectorEnv
A language script  language/episodes.py: an episode's tokens and turns, and the batch
                   language/envs.py: what the turn loop calls
                   language/sampler.py: the loop over tokens
                   language/policy.py: log-probabilities with a gradient
                   text_envs/contract.py: what a text environment must do

The rest is imported by those, or when a flag asks for it: remote/ for --env remote, pi05/ for
the pi0.5 scripts.
"""
