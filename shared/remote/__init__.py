"""Environments in other processes and on other machines. Only remote_env.py needs torch."""
