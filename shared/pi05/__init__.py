"""What fpo_pi05.py and dppo_pi05.py need of pi0.5, written once."""
