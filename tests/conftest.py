import functools
import os
import signal
import tempfile

# Otherwise torch's idle threads spin, which slows tests that run side by side many times over.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

from shared.storage import secrets

STATE = tempfile.TemporaryDirectory()  # for the receipts that runs leave
os.environ["XDG_STATE_HOME"] = STATE.name

# Under nohup, or in the background, children would ignore the signals that tests send them.
# Unlike that, a handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("qwen2") is the folder of a tiny random model of that architecture."""
    import tiny_models

    return functools.cache(lambda kind: tiny_models.save(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Every test runs seeded, on one thread and in a folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    secrets.SEEN.clear()  # or one test's would be masked in another's output
    torch.set_num_threads(1)
    torch.manual_seed(0)
