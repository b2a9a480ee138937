"""LeRobot's data sets. These are made up, in the layouts that the lerobot package writes."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import checkpoint, last_json, run_main
from PIL import Image

from algos import clone, dppo_pixels
from shared.demos import Demonstrations
from shared.errors import UserError
from shared.formats.demo_files import read_demos

av = pytest.importorskip("av", reason="needs the lerobot extra")
pa = pytest.importorskip("pyarrow", reason="needs the lerobot extra")
pq = pytest.importorskip("pyarrow.parquet", reason="needs the lerobot extra")

LENGTHS, FPS, CAMERA = [13, 1, 22, 7, 18], 30, "observation.images.front"
STARTS = np.cumsum([0, *LENGTHS])
VERSIONS = pytest.mark.parametrize("version", ["v2.1", "v3.0"])
PATTERNS = {
    "v2.1": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    "v3.0": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


def picture(row):
    """The row's number in six stripes, which survive any compression."""
    bits = 255 * (row >> np.arange(6) & 1)
    return np.broadcast_to(bits.repeat(8)[None, :, None], (32, 48, 3)).astype(np.uint8, order="C")


def numbers(images):
    return ((images[:, 0, 16, 4::8] > 128) << torch.arange(6)).sum(1)


def new(path):
    Path("set", path).parent.mkdir(parents=True, exist_ok=True)
    return Path("set", path)


def film(path, rows, rate=FPS, lost=()):
    """With few key frames, and with frames that are stored out of their order."""
    with av.open(str(new(path)), "w") as video:
        stream = video.add_stream("libx264", rate, {"g": "9", "bf": "2", "b_strategy": "0"})
        stream.codec_context.height, stream.codec_context.width = 32, 48
        for count, row in enumerate(rows):
            frame = av.VideoFrame.from_ndarray(picture(row))
            frame.pts = count
            video.mux([] if row in lost else stream.encode(frame))
        video.mux(stream.encode())


def write(version, kind="video", edit=lambda columns: None, shift=0, info=None, **faults):
    """Row r has the picture of r, the state [r, -r] and the action [r / 20 - 1, 2]."""
    rows, frame = np.arange(STARTS[-1]), np.concatenate([np.arange(n) for n in LENGTHS])
    columns = {
        "observation.state": [[float(row), -float(row)] for row in rows],
        "action": [[row / 20 - 1, 2.0] for row in rows],
        "timestamp": np.float32(frame / FPS),
        "frame_index": frame,
        "episode_index": np.repeat(np.arange(5), LENGTHS),
    }
    if kind == "image":
        files = [io.BytesIO() for _ in rows]
        for row, file in zip(rows, files, strict=True):
            Image.fromarray(picture(row)).save(file, "PNG")
        columns[CAMERA] = [{"bytes": file.getvalue(), "path": "x.png"} for file in files]
    edit(columns)
    episodes = [{"episode_index": i, "length": n} for i, n in enumerate(LENGTHS)]
    groups = [[0, 1, 2], [3, 4]] if version == "v3.0" else [[i] for i in range(5)]
    for number, group in enumerate(groups):
        start, stop = STARTS[group[0]], STARTS[group[-1] + 1]
        name = f"file-{number:03d}" if version == "v3.0" else f"episode_{number:06d}"
        pq.write_table(pa.table(columns)[start:stop], new(f"data/chunk-000/{name}.parquet"))
        names = {"chunk_index": 0, "file_index": number, "episode_index": number}
        path = PATTERNS[version].format(video_key=CAMERA, episode_chunk=number // 2, **names)
        film(path, rows[start:stop], **faults)
        for i in group:
            where = {"chunk_index": 0, "file_index": number}
            where["from_timestamp"] = (STARTS[i] - start + shift) / FPS
            where["to_timestamp"] = (STARTS[i + 1] - start) / FPS
            episodes[i] |= {f"videos/{CAMERA}/{key}": x for key, x in where.items()}
    if version == "v3.0":
        pq.write_table(
            pa.Table.from_pylist(episodes), new("meta/episodes/chunk-000/file-0.parquet")
        )
    else:
        new("meta/episodes.jsonl").write_text("".join(json.dumps(x) + "\n" for x in episodes))
    features = {key: {"dtype": "float32", "shape": [2]} for key in ("observation.state", "action")}
    features[CAMERA] = {"dtype": kind, "shape": [32, 48, 3]}
    about = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "features": features}
    about["video_path"] = PATTERNS[version]
    new("meta/info.json").write_text(json.dumps(about | (info or {})))


def load(**settings):
    return Demonstrations(clone.Args(**{"demos": "set"} | settings), torch.device("cpu"))


@VERSIONS
@pytest.mark.parametrize("kind", ["video", "image"])
def test_every_frame_is_in_step_with_its_state_and_action(version, kind):
    write(version, kind)
    demos, rows = load(horizon=2), torch.arange(61)
    assert demos.shapes == {"images/front": (3, 32, 48), "state": (2,)}
    assert numbers(demos.cameras["images/front"][rows.tolist()]).equal(rows)
    assert demos.columns["raw_obs"][:, 0].equal(rows.float())
    assert demos.columns["action"][:, 0, 0].tolist() == pytest.approx(rows / 30 - 1, abs=1e-6)
    assert (~demos.columns["executed"][:, 1]).nonzero()[:, 0].tolist() == list(STARTS[1:] - 1)


def test_rows_that_begin_late_in_their_video_get_the_frames_of_their_times():
    write("v2.1")
    film(PATTERNS["v2.1"].format(episode_chunk=1, video_key=CAMERA, episode_index=2), range(4, 36))
    table = pq.read_table(path := "set/data/chunk-000/episode_000002.parquet")
    pq.write_table(table.set_column(2, "timestamp", [(10 + np.arange(22)) / FPS]), path)
    assert numbers(load().cameras["images/front"][list(range(61))]).equal(torch.arange(61))


def change(key, row, value):
    return {"edit": lambda columns: columns[key].__setitem__(row, value)}


@VERSIONS
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"lost": [20]}, "has no frame at"),
        ({"lost": [60]}, "has no frame at"),
        ({"rate": 25}, "has no frame at"),
        (change("timestamp", 20, 5 / FPS), "not 1 / fps apart"),
        (change("timestamp", 20, np.nan), "not 1 / fps apart"),
        (change("frame_index", 20, 5), "row 20 is out of its order"),
        (change("episode_index", 13, 0), "row 13 is out of its order"),
        (change("action", 20, [0.0, None]), "NaN or infinity in row 20"),
        (change("action", 20, [0.0]), "differ in length"),
        (change("action", 20, None), "differ in length"),
        ({"edit": lambda columns: columns.pop("action")}, "no column 'action'"),
        ({"info": {"codebase_version": "v1.6"}}, "v2.1, v3.0"),
        ({"info": {"fps": 0}}, "Cannot read"),
        ({"info": {"video_path": "../{video_key}.mp4"}}, "inside the data set"),
        ({"info": {"video_path": "{video_key.__class__}"}}, "inside the data set"),
        ({"info": {"video_path": "{video_key}.mp4"}}, "lacks its video"),
    ],
)
def test_what_is_out_of_step_or_damaged_is_refused(version, fault, message):
    write(version, **fault)
    with pytest.raises(UserError, match=message):
        load()


def test_an_episode_may_not_reach_into_the_next_ones_frames():
    write("v3.0", shift=1)
    with pytest.raises(UserError, match="episode 0 outlasts its video"):
        load()


@VERSIONS
def test_a_lost_table_or_a_torn_video_is_refused(version):
    write(version)
    video = sorted(Path("set").rglob("*.mp4"))[-1]
    video.write_bytes(video.read_bytes()[:300])
    with pytest.raises(UserError, match="Cannot read"):
        load()
    for key in ("observation.state", "state"):  # which needs no video
        assert load(obs_keys=[key]).obs_size == 2
    sorted(Path("set/data").rglob("*.parquet"))[-1].unlink()
    with pytest.raises(UserError, match="lists 61 steps"):
        load()


def test_a_hub_name_is_downloaded_and_a_mistyped_path_is_not(monkeypatch):
    write("v3.0")
    asked = []

    def fetch(name, repo_type, allow_patterns):
        asked.append((name, repo_type, allow_patterns))
        return "set" if name == "lab/pick" else "."

    monkeypatch.setattr("huggingface_hub.snapshot_download", fetch)
    assert read_demos("lab/pick", None, []).lengths.tolist() == LENGTHS
    assert asked[-1] == ("lab/pick", "dataset", ["meta/*", "data/*", "videos/*"])
    with pytest.raises(UserError, match=r"no LeRobot data set on the Hub \(it has no meta/info"):
        read_demos("lab/text", None, [])
    for name in ("set/typo", "data/a.hdf5", "a/b/c", "pick"):
        with pytest.raises(UserError, match="is not a file or a folder"):
            read_demos(name, None, [])
    assert len(asked) == 3


def test_a_clone_made_without_an_environment_keeps_the_units_of_its_data(capsys, monkeypatch):
    from camera_envs import Beacon

    write("v3.0")
    sizes = ["--hidden-size", 8, "--minibatch-size", 8, "--threads", 1]
    run_main(clone, "--demos", "set", *sizes, "--total-steps", 2, "--run-dir", "clone")
    taken, step, start = [], Beacon.step, Beacon.__init__

    def wide(env, **options):
        start(env, "side,taken,left")
        env.observation_space["side"] = type(env.action_space)(0, 255, (32, 48, 3), np.uint8)

    show = Beacon.show
    monkeypatch.setattr(Beacon, "__init__", wide)
    monkeypatch.setattr(Beacon, "show", lambda env: show(env) | {"side": picture(0)})
    monkeypatch.setattr(Beacon, "step", lambda env, x: taken.append(x) or step(env, x))
    flags = "--init-from clone --env camera_envs:Beacon --num-envs 2 --num-steps 4 --env-workers 1"
    flags += " --minibatch-size 8 --total-steps 8 --eval-every 1 --eval-episodes 1 --run-dir run"
    flags += " --threads 1"
    run_main(dppo_pixels, *flags.split())
    assert checkpoint("run")["state"]["envs"]["action_range"] == [[-1, 2], [2, 2]]
    run_main(dppo_pixels, "--resume", "--run-dir", "run", "--total-steps", 16)
    monkeypatch.setattr(dppo_pixels.Agent, "act", lambda *_: torch.ones(1, 1, 2) / 3)
    run_main(dppo_pixels, "--eval", "--run-dir", "run")
    assert last_json(capsys.readouterr().out)["episodes"] == 1
    assert taken[-1].tolist() == pytest.approx([1, 2 + 4 / 3])  # a constant one can still move

    monkeypatch.setattr(Beacon, "action_space", type(Beacon.action_space)(-1.0, 1.0, (2,)))
    with pytest.raises(UserError, match="past the bounds"):
        run_main(clone, "--eval", "--run-dir", "clone", "--env", "camera_envs:Beacon")
