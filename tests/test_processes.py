"""Child processes: their calls, their deadlines, and that nothing is left of them."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from shared.errors import UserError
from shared.processes import Child, ChildDied, Children, report_progress


class Servant:
    def __init__(self, complaint=""):
        if complaint:
            raise UserError(complaint)

    def run(self, function, *arguments):
        return function(*arguments)

    def close(self):
        Path("closed").touch()


def started():
    child = Child(Servant)
    child.receive(60)
    return child


def run(child, *call, seconds=60):
    child.send("run", *call)
    return child.receive(seconds)


def family():
    """The guardian, the child, and a daemon that has left both its parent and its session."""
    daemon = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)
    return [os.getppid(), os.getpid(), int(daemon)]


def alive(pids):
    count = 0
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            count += psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return count


def assert_gone_soon(pids):
    deadline = time.monotonic() + 30
    while alive(pids):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def dawdle(steps):
    for _ in range(steps):
        time.sleep(0.1)
        report_progress()


def has_torch():
    return "torch" in sys.modules


def terminate_own_children():
    program = subprocess.Popen(["sleep", "600"])
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    fork.start()
    time.sleep(0.5)
    program.terminate(), fork.terminate(), fork.join()
    return program.wait(), fork.exitcode


def test_a_child_answers_survives_its_errors_and_closes_its_object():
    with closing(started()) as child:
        pids = run(child, family)
        assert run(child, bytes, 2**22) == bytes(2**22) and not run(child, has_torch)
        with pytest.raises(UserError, match=r"(?s)in run.*ZeroDivisionError"):
            run(child, divmod, 1, 0)
        assert alive(pids) == 3 and not Path("closed").exists()
    assert not alive(pids) and Path("closed").exists()


def test_a_mistake_in_the_constructor_comes_as_the_first_answer():
    with closing(Child(Servant, "Plug it in.")) as child, pytest.raises(UserError) as caught:
        child.receive(60)
    assert str(caught.value) == "Plug it in."


def test_progress_puts_the_deadline_off_and_a_hang_shows_its_frames(capfd):
    child = started()
    pids = run(child, family)
    run(child, dawdle, 25, seconds=1.5)
    with pytest.raises(TimeoutError):
        run(child, time.sleep, 600, seconds=0.2)
    assert not alive(pids) and 'test_processes.py", line' in capfd.readouterr().err


@pytest.mark.parametrize(("death", "status"), [((os._exit, 3), 3), ((signal.raise_signal, 9), 137)])
def test_a_dead_child_gives_its_status_and_leaves_nothing(death, status):
    child = started()
    pids = run(child, family)
    with pytest.raises(ChildDied, match=f"exit status {status}"):
        run(child, *death)
    assert not alive(pids)


def test_a_child_outlives_a_request_to_stop_but_its_own_children_do_not():
    with closing(started()) as child:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            os.killpg(child.guardian.pid, number)
        assert run(child, terminate_own_children) == (-signal.SIGTERM, -signal.SIGTERM)


def test_a_stopped_child_ends_with_a_parent_that_is_killed():
    with closing(started()) as parent:
        pids = run(parent, become_a_parent)
        os.kill(pids[1], signal.SIGSTOP)
        os.kill(parent.guardian.pid, signal.SIGKILL)  # so that it cannot do the clearing up
        os.kill(run(parent, os.getpid), signal.SIGKILL)
        assert_gone_soon(pids)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_hung_child_can_be_killed_whatever_has_hit_its_guardian(blow):
    with closing(started()) as child:
        pid = run(child, os.getpid)
        child.send("run", time.sleep, 600)
        os.kill(child.guardian.pid, blow)
        os.waitid(os.P_PID, child.guardian.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        child.kill()
        with pytest.raises(ChildDied):
            child.receive(10)
    assert_gone_soon([pid])  # it closes its pipe a moment before it is gone


def test_a_fork_of_the_parent_does_not_keep_a_child_from_closing():
    child = started()
    pids = run(child, family)
    with multiprocessing.get_context("fork").Pool(1):  # it has copies of all our descriptors
        child.close()
    assert not alive(pids) and Path("closed").exists()


def become_a_parent():
    Servant.child = started()
    return run(Servant.child, family)


def test_a_pool_grows_while_calls_wait_and_replaces_the_dead():
    pool = Children(2, Servant)
    assert len({pool.call("run", os.getpid) for _ in range(3)}) == pool.count == 1
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: pool.call("run", time.sleep, 1), range(3)))
    assert pool.count == 2
    for _ in range(2):
        with pytest.raises(ChildDied):
            pool.call("run", os._exit, 1)
    assert pool.call("run", abs, -1) == 1
    pool.idle.get().close()
