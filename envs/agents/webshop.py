"""`--env webshop`: find, configure and buy a product in a text shop, for WebShop's score."""

import re
from dataclasses import dataclass
from typing import Any

from envs.agents.catalogue import Goal, Product, load_goals, load_products, option_value
from envs.agents.data import Agent, pick
from envs.agents.stored import is_large
from envs.agents.tools import BadCall, Reset, Step, Tools, cut, finish, prompt
from shared.errors import import_extra

HITS, PAGE = 50, 10
FILLER = {"a", "an", "and", "by", "for", "in", "of", "on", "or", "the", "to", "with"}


def title_words(product: Product) -> set[str]:
    """WebShop takes the nouns, which needs a tagger. We take all the words that carry meaning."""
    return set(re.findall(r"[^\W\d_]{2,}", product.title.lower())) - FILLER


def type_score(bought: Product, wanted: Product) -> float:
    words = title_words(wanted)
    share = len(words & title_words(bought)) / len(words) if words else 0.2
    if share < 0.1:
        return 0.1 if share else 0.0
    same_query = bought.query and bought.query == wanted.query
    same_shelf = len(set(bought.categories) & set(wanted.categories)) >= 2
    return 1.0 if same_query or same_shelf or share > 0.2 else 0.5


def score(bought: Product, chosen: list[str], goal: Goal) -> float:
    """The share of the attributes, options and price that suit, scaled by the product's type."""
    fuzz = import_extra("rapidfuzz.fuzz", "webshop")
    tidy = import_extra("rapidfuzz.utils", "webshop").default_process

    def among(wanted: str, found: list[str]) -> bool:
        return any(round(fuzz.token_set_ratio(x, wanted, processor=tidy)) > 85 for x in found)

    text = " ".join([bought.title, *bought.features, bought.description]).lower()
    met = [among(x, bought.attributes) or x.lower() in text for x in goal.attributes]
    met += [among(x, chosen) for x in goal.options]
    met += [bought.price <= goal.price_limit]
    return type_score(bought, goal.product) * sum(met) / len(met)


@dataclass(eq=False, kw_only=True)
class WebShop(Agent):
    products: str | None = None  # if given, `data` holds the goals, and otherwise the products
    attributes: str | None = None
    max_new_tokens, max_turns = 256, 8

    def __post_init__(self) -> None:
        import_extra("rapidfuzz", "webshop")
        shop = self.products or self.data, self.attributes, self.data_encoding
        self.stock, self.index = load_products(*shop)
        self.goals = load_goals(self.products and self.data, *shop, self.split, self.holdout)
        self.tools = Tools(self.search, self.click, native=self.native)

    @classmethod
    def build_caches(cls, **options: Any) -> None:
        """A large shop is indexed now, once for all processes, and under no time limit."""
        if is_large(options.get("products") or options.get("data")):
            cls(**options)

    def reset(self, *, seed: int) -> Reset:
        self.goal = pick(self.goals, seed)
        self.hits: list[Product] = []
        self.product: Product | None = None
        self.chosen: dict[str, str] = {}
        self.page, self.bought = 0, False
        return prompt(f"Buy what the customer asks for.\n{self.tools.instructions}", self.goal.text)

    def listed(self) -> list[Product]:
        return self.hits[self.page * PAGE : (self.page + 1) * PAGE]

    def results_page(self) -> str:
        self.product = None
        lines = [f"Page {self.page + 1}, of {len(self.hits)} results"]
        lines += [f"[{p.asin}] {p.title[:200]} ${p.price:.2f}" for p in self.listed()]
        has_more = len(self.hits) > (self.page + 1) * PAGE
        links = ["[prev]"] * (self.page > 0) + ["[next]"] * has_more
        return "\n".join(lines + links)

    def product_page(self, product: Product) -> str:
        lines = [f"{product.title} ${product.price:.2f}"]
        for name, values in product.options.items():
            shown = cut(" ".join(f"[{x}]" for x in values), 1200)
            lines.append(f"{name} (chosen: {self.chosen.get(name, 'none')}): {shown}")
        return "\n".join([*lines, "[description] [features] [back] [buy now]"])

    def search(self, query: str) -> str:
        """Search the shop, from any page."""
        self.hits, self.page = [self.stock[i] for i in self.index.rank(query, HITS)], 0
        return self.results_page()

    def click(self, link: str) -> str:
        """Click something that the page shows in [brackets]."""
        link = link.strip().lower()
        link = link[1:-1] if link.startswith("[") and link.endswith("]") else link
        if self.product:
            return self.click_on_product(self.product, link)
        for product in self.listed():
            if link == product.asin.lower():
                self.product, self.chosen = product, {}
                return self.product_page(product)
        page = self.page + {"next": 1, "prev": -1}.get(link, 0)
        if page == self.page or not 0 <= page * PAGE < len(self.hits):
            raise BadCall("This page has no such link.")
        self.page = page
        return self.results_page()

    def click_on_product(self, product: Product, link: str) -> str:
        tabs = {"description": product.description, "features": "\n".join(product.features)}
        if link in tabs:
            return tabs[link] or "None given."
        if link == "back":
            return self.results_page()
        names = [name for name, values in product.options.items() if link in values]
        if link == "buy now":
            self.bought = True
        elif names:  # where two options share a value, it goes to one that is still open
            self.chosen[min(names, key=lambda name: name in self.chosen)] = link
        else:
            raise BadCall("This page has no such link.")
        return self.product_page(product)

    def step(self, reply: str) -> Step:
        page = self.tools.react(reply)
        if not (self.bought and self.product):
            return self.tools.observe(page)
        chosen = list(self.chosen.values())
        reward = score(self.product, chosen, self.goal)
        # WebShop's score matches options loosely, and takes "large" for "x-large".
        exact = reward == 1 and {option_value(x) for x in self.goal.options} <= set(chosen)
        return finish(reward, success=reward == 1, exact_match=exact)
