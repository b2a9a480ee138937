"""`--env miniwob`: small web tasks in headless Chromium, with one JSON step a turn.

The reward is the page's own, with no limit or penalty on wall time. A failure earns 0 rather
than the page's -1: otherwise running out of turns would pay better than trying.
"""

import json
from typing import Any, Literal

from envs.agents.browser import Browser, pages
from envs.agents.data import cell, names_of, pick, require_tasks
from envs.agents.tools import BadCall, Reset, Step, Tools, cut, finish, first_object, prompt
from shared.errors import import_extra, require
from shared.text_envs.tables import map_rows, read_rows

# Tasks that a page's text is enough for. The variants of one task stay on the same side.
TRAIN_TASKS = """click-button,click-button-sequence,click-checkboxes,click-checkboxes-large,
click-checkboxes-soft,click-collapsible-nodelay,click-collapsible-2-nodelay,click-dialog,
click-dialog-2,click-tab,click-tab-2,choose-list,enter-text,enter-text-2,enter-text-dynamic,
enter-password,focus-text,focus-text-2,email-inbox,guess-number,multi-layouts,multi-orderings,
navigate-tree,search-engine,simple-arithmetic,simple-algebra,social-media"""
TEST_TASKS = (
    "click-link,click-option,click-widget,click-scroll-list,find-word,login-user,read-table"
)
SYSTEM = 'Do the task. Reply with one JSON step, like {"action": "click", "id": 1}. Actions:\n'
SELECT = """
const list = core.previousDOMInfo[arguments[0]], option = list.options[arguments[1]];
option.selected = !(list.multiple && option.selected);
list.dispatchEvent(new Event("change", {bubbles: true}));
"""


def show(element: dict[str, Any]) -> str:
    """One line of the page. An element with no text goes by its HTML id or class."""
    if element["tag"] == "t":  # bare text, which cannot be clicked
        return element["text"]
    names = [x for x in (element["id"], element["classes"]) if x and isinstance(x, str)]
    text = json.dumps(element["text"], ensure_ascii=False) if element.get("text") else ""
    state = [
        f"{key}={json.dumps(element[key], ensure_ascii=False)}"
        for key in ("value", "options")
        if element.get(key, "") != ""
    ]
    parts = [element["tag"].lower(), text or next(iter(names), ""), *state]
    return " ".join([*filter(None, parts), f"id={element['ref']}"])


def json_step(reply: str) -> tuple[str, dict[str, Any]]:
    arguments = first_object(reply)
    arguments.pop("thought", None)
    return str(arguments.pop("action", "")), arguments


class MiniWob:
    heavy = True
    max_new_tokens, max_turns = 128, 10

    def __init__(
        self,
        data: str | None = None,
        split: str = "train",
        tasks: Any = "",
        eval_tasks: Any = "",
        native: bool = False,
        data_encoding: str | None = None,
    ) -> None:
        """`tasks` or `data` alone, with no `eval_tasks`, is validated on other seeds."""
        require(not (data and tasks), "Name MiniWoB's tasks in --data or in tasks=, not both.")
        if data:
            rows = read_rows(data, ("task",), data_encoding)
            tasks = list(map_rows(lambda row: cell(row, "task"), rows))
        train, test = tasks or TRAIN_TASKS, eval_tasks or tasks or TEST_TASKS
        if not tasks:
            train = [task for task in names_of(train) if task not in names_of(test)]
        self.tasks, self.split = names_of(train if split == "train" else test), split
        require(self.tasks, "There is no MiniWoB task to play.")
        require_tasks(names_of(train) + names_of(test), pages(), "MiniWoB")
        self.tools = Tools(self.click, self.type, self.select, self.press, native=native)
        self.webdriver, self.browser = import_extra("selenium.webdriver", "miniwob"), Browser()

    def element(self, id: int) -> dict[str, Any]:
        if id not in self.elements or id < 0:
            raise BadCall(f"The page has no id {id}.")
        return self.elements[id]

    def click(self, id: int) -> str:
        """Click an element."""
        self.browser.run("core.elementClick(arguments[0])", self.element(id)["ref"])
        return ""

    def type(self, id: int, text: str) -> str:
        """Replace a field's text."""
        if not isinstance(self.element(id).get("value"), str) or "options" in self.element(id):
            raise BadCall(f"id {id} is not a text field.")
        self.click(id)
        self.browser.run("core.previousDOMInfo[arguments[0]].select?.()", id)
        keys = "".join(c for c in text[:500] if c.isprintable()) or self.webdriver.Keys.BACKSPACE
        self.webdriver.ActionChains(self.browser.driver).send_keys(keys).perform()
        return ""

    def select(self, id: int, option: str) -> str:
        """Choose from a list."""
        if option not in (options := self.element(id).get("options", [])):
            raise BadCall(f"id {id} has no such option.")
        self.browser.run(SELECT, id, options.index(option))
        return ""

    def press(self, key: Literal["enter", "tab", "up", "down"]) -> str:
        """Press a key."""
        code = getattr(self.webdriver.Keys, key.upper())
        self.webdriver.ActionChains(self.browser.driver).send_keys(code).perform()
        return ""

    def look(self, page: dict[str, Any]) -> str:
        self.elements = {element["ref"]: element for element in page["elements"]}
        return "\n".join(map(show, page["elements"]))

    def reset(self, *, seed: int) -> Reset:
        self.browser.start(pick(self.tasks, seed), f"{self.split} {seed}")
        page = self.browser.read()
        native = f"Do the task. {self.tools.instructions}"
        system = native if self.tools else SYSTEM + self.tools.listing
        return prompt(system, f"{cut(self.look(page))}\nTask: {page['goal']}")

    def step(self, reply: str) -> Step:
        try:
            self.tools.call(*self.tools.native_call(reply) if self.tools else json_step(reply))
        except BadCall as error:
            return self.tools.observe(f"Error: {error}")
        page = self.browser.read()
        if page["done"]:
            return finish(max(0, page["reward"]), success=page["reward"] == 1)
        return self.tools.observe("\n" + self.look(page))

    def healthy(self) -> bool:
        try:
            return self.browser.run("return true")
        except Exception:  # selenium's own errors, or those of its connection
            return False

    def close(self) -> None:
        self.browser.close()
