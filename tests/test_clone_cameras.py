"""Cloning from images: reading them in step with their actions, and what the clone may meet."""

import json
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import camera_envs
import numpy as np
import pytest
import torch
from camera_envs import Beacon, episodes, write_hdf5
from helpers import checkpoint, last_json, run_main, same_weights

from algos import clone, dppo_pixels
from shared.demos import Demonstrations
from shared.errors import UserError
from shared.simulators.spaces import as_seen

h5py = pytest.importorskip("h5py", reason="needs the hdf5 extra")
BEACON = "camera_envs:Beacon"
SMALL = ["--hidden-size", 32, "--minibatch-size", 32, "--threads", 1, "--run-dir", "clone"]


def load(**settings):
    return Demonstrations(clone.Args(**{"env": BEACON} | settings), torch.device("cpu"))


def score(capsys, *flags):
    run_main(clone, "--eval", "--run-dir", "clone", "--eval-episodes", 8, *flags)
    return last_json(capsys.readouterr().out)["episodic_return"]


def write_zarr(dtype="u1", **options):
    zarr = pytest.importorskip("zarr", reason="needs the zarr extra")
    top, each = zarr.open_group("a.zarr", mode="w"), list(episodes(**options))
    for key in each[0]:
        values = np.concatenate([x[key] for x in each])
        values = values.astype(dtype) if values.ndim == 4 else values
        top.create_array(f"data/{key}", data=values, chunks=(7, *values.shape[1:]))
    top["meta/episode_ends"] = np.cumsum([len(x["action"]) for x in each])
    return "a.zarr"


def write_minari(monkeypatch, jpeg):
    from test_interfaces import collect  # which skips without Minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    env = Beacon(side=32)
    collect(env, lambda _: env.light, episodes=8, jpeg_encoding=jpeg)
    return "set-v0"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["hdf5", "gzip", "zarr", "zip", "floats", "minari", "jpeg"])
def test_each_image_comes_with_its_own_action_and_state(kind, monkeypatch):
    monkeypatch.setattr("shared.formats.demo_files.BLOCK_NUMBERS", 3 * 32 * 32 * 3)
    if kind in ("hdf5", "gzip"):
        write_hdf5(name := "a.hdf5", {"compression": "gzip"} if kind == "gzip" else {}, side=32)
    elif kind in ("minari", "jpeg"):
        name = write_minari(monkeypatch, jpeg=kind == "jpeg")
    else:
        name = write_zarr("f4" if kind == "floats" else "u1", side=32)
        name = shutil.make_archive("a", "zip", name) if kind == "zip" else name
    demos = load(demos=name, env_kwargs={"side": 32}, holdout=0.25, horizon=2)
    assert demos.shapes == {"images/front": (3, 32, 32), "images/side": (3, 32, 32), "state": (2,)}
    assert len(demos.held_out["action"]) == 10 and len(demos.columns["action"]) == 30
    for batch in (demos.draw(200), demos.held_out):
        obs = batch["raw_obs"]
        assert obs["images/front"].dtype == torch.uint8
        lit = [obs[f"images/{x}"][:, 0, -1, 0] > 128 for x in ("front", "side")]
        assert batch["action"][:, 0].equal(torch.stack(lit, dim=1).float() - 0.5)
        assert batch["executed"][:, 1].equal(obs["state"][:, 1] > 1)


def test_images_that_outgrow_the_free_memory_are_never_held_together(monkeypatch):
    with h5py.File("a.hdf5", "w") as file:
        file["data/demo_0/actions"] = np.arange(2000)[:, None] / 2000
        images = file.create_dataset("data/demo_0/obs/eye", (2000, 128, 128, 3), "u1")
        for row in range(2000):
            images[row] = np.full((128, 128, 3), row % 250, "u1")
    monkeypatch.setattr("shared.demos.free_bytes", lambda: 5e7)  # the images take 1e8 bytes
    tracemalloc.start()
    batch = load(demos="a.hdf5", env=None, obs_keys=["eye"]).draw(50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5e7
    rows = (2000 * batch["action"].flatten()).round()
    assert batch["raw_obs"]["images/eye"][:, 2, -1, -1].tolist() == (rows % 250).tolist()

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=9e7))
    with pytest.raises(UserError, match="TMPDIR"):
        load(demos="a.hdf5", env=None, obs_keys=["eye"])


def test_a_large_image_is_averaged_over_squares():
    image = torch.arange(4 * 7, dtype=torch.uint8).reshape(1, 4, 7) * 2
    assert as_seen(image, 4).tolist() == [[[[8, 12, 16], [36, 40, 44]]]]
    assert as_seen(image, 7).equal(image[:, None])
    assert as_seen(torch.zeros(1, 480, 640, 3), 128).shape == (1, 3, 96, 128)


def test_a_shift_moves_each_image_by_itself_and_repeats_the_edge():
    torch.manual_seed(0)
    grid = torch.cartesian_prod(torch.arange(9), torch.arange(12)).T.reshape(1, 2, 9, 12).byte()
    moved = clone.shifted(grid.repeat(400, 1, 1, 1), 2)
    shifts = moved[:, :, 4, 6].int() - torch.tensor([4, 6])
    assert len(shifts.unique(dim=0)) == 25 and shifts.abs().max() == 2
    last = torch.tensor([8, 11])[:, None, None]
    assert moved.equal((grid + shifts[..., None, None]).clamp(min=0).minimum(last).byte())
    assert clone.shifted(grid, 0).equal(grid)


def test_an_images_samples_share_its_features_and_its_action():
    write_hdf5("a.hdf5")
    demos, args = load(demos="a.hdf5"), clone.Args(minibatch_size=24, shift=0)
    agent = SimpleNamespace(normalizer=lambda obs: obs["images/front"][:, 0, -1, :1] / 255)
    obs, minibatch = clone.draw(agent, demos, args)
    assert obs.shape == (24, 1) and minibatch["action"][:, 0, :1].equal(obs - 0.5)
    assert (obs.view(6, 4).diff() == 0).all()


@pytest.mark.parametrize("size", [(8, 8), (11, 12), (84, 84), (96, 128), (13, 75)])
def test_a_keypoint_is_the_centre_of_its_heat_map(size):
    camera = dppo_pixels.Keypoints(1, *size)
    heat = torch.zeros_like(camera.net(torch.zeros(1, 1, *size)))
    heat[0, 0, -1, 0] = heat[0, 1, 0, -1] = 99
    camera.net.forward = lambda _: heat
    points = camera(torch.zeros(1, 1, *size, dtype=torch.uint8)).view(32, 2)
    bottom, right = (2 if cells > 1 else -2 for cells in heat.shape[2:])
    assert points[:2].tolist() == [[bottom, -2], [-2, right]]


@pytest.mark.parametrize("policy", ["flow", "diffusion", "gaussian"])
def test_a_clone_learns_what_only_its_cameras_show(policy, capsys):
    write_hdf5("a.hdf5", count=16)
    flags = ["--demos", "a.hdf5", "--env", BEACON, "--policy", policy, "--shift", 1]
    run_main(clone, *flags, *SMALL, "--total-steps", 200)
    assert score(capsys) > -2.5  # a blind policy gets -10
    config, state = json.loads(Path("clone/config.json").read_text()), checkpoint("clone")["state"]
    name = "normalizer.cameras.1.net.0.weight"
    assert config["optimizer"] == "soap" and not state["agent"][name].equal(state["learner"][name])


def test_a_clone_is_shown_what_it_knows_in_its_order_and_nothing_else(capsys):
    write_hdf5("a.hdf5")
    run_main(clone, "--demos", "a.hdf5", "--env", BEACON, *SMALL, "--total-steps", 20)
    more = "keys=secret,left,side,taken,front"
    assert score(capsys) == score(capsys, "--env-kwargs", more)
    for options, message in {
        "keys=front,taken,left": "its cameras are",
        "side=32": r"its cameras are .*\[32, 32, 3\]",
        "keys=front,side,taken,secret": "it observes",
        "keys=front,side": "it observes",
        "keys=taken,left": "shows no uint8 image",
    }.items():
        with pytest.raises(UserError, match=message):
            score(capsys, "--env-kwargs", options)


def test_keys_can_be_renamed_and_a_lone_camera_needs_no_name(capsys):
    write_hdf5("a.hdf5")
    keys = ["pixels/side=side", "pixels/front=front", "taken"]
    with pytest.raises(UserError, match="its cameras are"):
        load(demos="a.hdf5", env="camera_envs:nested", obs_keys=["side", "front", "taken"])
    demos = load(demos="a.hdf5", env="camera_envs:nested", obs_keys=keys)
    assert list(demos.shapes) == ["images/pixels/side", "images/pixels/front", "state"]

    flags = ["--demos", "a.hdf5", "--env", "camera_envs:bare", "--obs-keys", "front"]
    run_main(clone, *flags, *SMALL, "--total-steps", 2)
    assert np.isfinite(score(capsys, "--export", "a.pt2"))


@pytest.mark.parametrize(
    "shown", ["side,front,taken,left", "front,taken,left", "taken,side,left,front"]
)
def test_states_are_matched_by_place_wherever_the_cameras_stand(shown):
    write_hdf5("a.hdf5")
    settings = {"demos": "a.hdf5", "env_kwargs": {"keys": shown}}
    demos = load(obs_keys=["front", "taken", "remaining=left"], **settings)
    assert demos.columns["raw_obs"][0].tolist() == [0, 5]
    with pytest.raises(UserError, match="it observes"):
        load(obs_keys=["front", "remaining=left", "taken"], **settings)


def test_unless_they_are_named_a_robomimic_files_images_are_left_out(capsys):
    write_hdf5("a.hdf5", gain=0.5)
    assert not load(demos="a.hdf5", env=None).cameras
    assert "the images in front, side" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.full((5, 16, 16, 3), 0.5), "not whole numbers from 0 to 255"),
        (np.full((5, 16, 16, 3), 256), "not whole numbers from 0 to 255"),
        (np.full((5, 16, 16, 3), np.nan), "not whole numbers from 0 to 255"),
        (np.zeros((4, 16, 16, 3), "u1"), r"demo_3 has front of shape \(4, 16, 16, 3\)"),
        (np.zeros((5, 16, 12, 3), "u1"), r"demo_3 has front of shape \(5, 16, 12, 3\)"),
        (None, "never written in full"),
    ],
)
def test_images_that_are_no_bytes_or_out_of_step_are_refused(values, message):
    write_hdf5("a.hdf5")
    with h5py.File("a.hdf5", "a") as file:
        del file[place := "data/demo_3/obs/front"]
        file.create_dataset(
            place,
            **{"shape": (5, 16, 16, 3), "dtype": "u1"} if values is None else {"data": values},
        )
    with pytest.raises(UserError, match=message):
        load(demos="a.hdf5")


def test_a_resumed_clone_ends_as_a_whole_one_and_only_on_the_same_images(monkeypatch):
    camera_envs.write_hdf5("a.hdf5")
    monkeypatch.setattr(clone, "STEPS_PER_ITERATION", 3)
    flags, update = ["--demos", "a.hdf5", "--env", BEACON, *SMALL, "--total-steps", 9], clone.update
    run_main(clone, *flags, "--run-dir", "whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(clone, "update", lambda *a: 1 / (a[4].start - 6) and update(*a))
        run_main(clone, *flags)
    run_main(clone, "--resume", "--run-dir", "clone")
    assert same_weights("whole", "clone")
    with h5py.File("a.hdf5", "a") as file:
        file["data/demo_7/obs/side"][4, 0, 0, 0] = 7
    with pytest.raises(UserError, match="other data"):
        run_main(clone, "--resume", "--run-dir", "clone", "--total-steps", 12)
