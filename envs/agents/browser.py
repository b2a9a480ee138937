"""Headless Chromium on the pages of the `miniwob` package."""

import io
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from shared.errors import UserError, describe, import_extra, require

WIDTH, HEIGHT = 160, 210  # of every task
FLAGS = ["--headless", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run"]
FLAGS += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
FLAGS += ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=500,400"]
START = """
if (window.jQuery) jQuery.fx.off = true;  // no animations, so no page is read half-drawn
Math.seedrandom(arguments[0]);
core.startEpisodeReal();
clearTimeout(core.EP_TIMER);  // which would fail the episode after 10 s of wall time
core.clearTimer();
"""
READ = """
if (!window.core) return {done: true, reward: -1};  // a link led away from the task
const dom = core.getDOMInfo();
for (const [ref, info] of Object.entries(core.flattenDOMInfo(dom))) {
  const element = core.previousDOMInfo[ref];
  if (info.tag != "SELECT") continue;
  info.options = Array.from(element.options, option => option.text);
  info.value = Array.from(element.selectedOptions, option => option.text).join(", ");
  info.children = [];
  info.text = "";
}
return {done: WOB_DONE_GLOBAL, reward: WOB_RAW_REWARD_GLOBAL, goal: core.getUtterance(), dom};
"""


def pages() -> dict[str, Path]:
    folder = Path(str(import_extra("miniwob", "miniwob").__file__)).parent / "html/miniwob"
    return {path.stem: path for path in sorted(folder.glob("*.html"))}


def program(variable: str, *names: str) -> str:
    choices = [os.environ[variable]] if os.environ.get(variable) else names
    found = next(filter(None, map(shutil.which, choices)), None)
    require(
        found,
        f"Cannot find {choices[0]}. Install Chromium and its driver "
        f"(apt-get install chromium chromium-driver), or set {variable}.",
    )
    return str(found)


def leaves(element: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The innermost elements. Text that wraps over several lines counts as its parent's."""
    children = element["children"]
    if children and all(child["tag"] == "t" for child in children):
        yield element | {"text": " ".join(child["text"] for child in children)}
    elif not children:
        yield element
    else:
        for child in children:
            yield from leaves(child)


class Browser:
    def __init__(self) -> None:
        self.pages, webdriver = pages(), import_extra("selenium.webdriver", "miniwob")
        options = webdriver.ChromeOptions()
        options.binary_location = program(
            "MINIWOB_CHROME_BINARY", "chromium", "chromium-browser", "google-chrome"
        )
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # where it cannot sandbox itself
        for flag in FLAGS + ["--no-sandbox"] * as_root:
            options.add_argument(flag)
        options.unhandled_prompt_behavior = "accept"
        service = webdriver.ChromeService(program("MINIWOB_CHROMEDRIVER", "chromedriver"))
        try:
            self.driver = webdriver.Chrome(options, service)
        except Exception as error:
            if "only supports Chrome version" not in str(error):
                raise  # may pass, so the pool tries again
            raise UserError(f"chromedriver does not match ({describe(error)[:300]}).") from error

    def run(self, script: str, *arguments: Any) -> Any:
        return self.driver.execute_script(script, *arguments)

    def start(self, task: str, seed: str) -> None:
        """Loads the page afresh, since some keep state from one episode to the next."""
        self.driver.get(self.pages[task].as_uri())
        self.wait_for("window.core?.cover_div && !core.ept0")  # `get` can return too soon
        self.run(START, seed)
        self.wait_for("WOB_TASK_READY")

    def wait_for(self, condition: str) -> None:
        deadline = time.monotonic() + 10
        while not self.run(f"return Boolean({condition})"):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.driver.current_url} did not get ready")
            time.sleep(0.05)

    def read(self) -> dict[str, Any]:
        """`done`, `reward` with no penalty for time, and while not done `goal` and `elements`."""
        page = self.run(READ)
        if not page["done"]:
            goal = page["goal"]["utterance"] if isinstance(page["goal"], dict) else page["goal"]
            page |= {"goal": goal, "elements": list(leaves(page["dom"]))}
        return page

    def screenshot(self) -> Image.Image:
        whole = Image.open(io.BytesIO(self.driver.get_screenshot_as_png()))
        return whole.convert("RGB").crop((0, 0, WIDTH, HEIGHT))

    def close(self) -> None:
        self.driver.quit()
