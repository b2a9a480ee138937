"""WebShop's products and goals, read from its files or generated."""

import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from envs.agents.corpus import Bm25
from envs.agents.data import cell, located, once, take_split
from envs.agents.search import invented_names
from envs.agents.stored import Stored, corpus_rows, is_large
from shared.errors import require
from shared.text_envs.tables import Row, as_list, map_rows, nested, read_rows


@dataclass
class Product:
    asin: str
    title: str
    price: float
    query: str  # the search that found it when the shop was collected
    categories: list[str]
    description: str
    features: list[str]
    attributes: list[str]  # never shown
    options: dict[str, list[str]]
    instructions: list[dict[str, Any]]


@dataclass
class Goal:
    text: str
    product: Product
    attributes: list[str]
    options: list[str]
    price_limit: float


def generated_rows() -> list[Row]:
    """The default data: invented products."""
    kinds = ["mug", "lamp", "jacket", "backpack", "blanket", "kettle", "umbrella", "notebook"]
    traits = ["handmade", "lightweight", "recycled", "extra large", "easy clean", "gift boxed"]
    pairs = list(itertools.product(kinds, itertools.combinations(traits, 2)))
    rng, rows = random.Random(0), []
    for i, brand in enumerate(invented_names(rng, len(pairs))):
        kind, own = pairs[i][0], list(pairs[i][1])
        row = Row({"asin": f"P{i:03}", "name": f"{brand} {kind}", "query": kind, "attributes": own})
        colours = rng.sample(["red", "green", "blue", "black", "white"], 3)
        row |= {"pricing": [rng.randrange(5, 90)], "options": {"color": colours}}
        rows.append(Row(row | {"bulletpoints": own, "description": f"A {kind} by {brand}."}))
    return rows


def texts_of(value: Any) -> list[str]:
    return [str(x) for x in as_list(value)]


def product_of(row: Row, attributes: dict[str, Any]) -> Product | None:
    """From a row of items_shuffle.json, or from one that WebShop has already processed."""
    is_product = "name" in row or "title" in row
    require(is_product, "a product needs a name. If these are goals, add products=FILE.")
    if not (row.get("name") or row.get("title")):  # the full shop has some empty records
        return None
    asin = str(cell(row, "asin"))
    prices = re.findall(r"\d[\d,]*(?:\.\d+)?", str(cell(row, "pricing", default="")))
    options = nested(cell(row, "options", "customization_options", default={}))
    own = attributes.get(asin, {}).get("attributes") or cell(row, "attributes", default=[])
    return Product(
        asin,
        title=str(cell(row, "name", "title")),
        price=float(prices[0].replace(",", "")) if prices else 100.0,  # WebShop's default
        query=str(cell(row, "query", default="")).lower().strip(),
        categories=[c.strip() for c in cell(row, "product_category", default="").split("\u203a")],
        description=str(cell(row, "description", "full_description", default="")),
        features=texts_of(cell(row, "bulletpoints", "small_description", default=[])),
        attributes=texts_of(own),
        options={
            name.lower(): list(dict.fromkeys(map(option_value, values)))
            for name, values in options.items()
            if values
        },
        instructions=as_list(cell(row, "instructions", default=[])),
    )


def option_value(value: Any) -> str:
    text = str(value["value"] if isinstance(value, dict) else value)
    return text.strip().replace("/", " | ").lower()


def read_products(file: Any, attributes: str | None, encoding: str | None) -> Iterator[Product]:
    listed, *others = read_rows(attributes, ("asin",), encoding) if attributes else [Row()]
    require(not others, f"{attributes} must hold one JSON object, with a key for each asin.")
    by_asin, seen = dict(listed), set()
    rows = corpus_rows(file, ("asin",), encoding) if file else generated_rows()
    for product in map_rows(lambda row: product_of(row, by_asin), rows, "WebShop product"):
        if product and product.asin not in seen:
            seen.add(product.asin)
            yield product


def searchable(product: Product) -> str:
    options = itertools.chain(*product.options.values())
    return " ".join([product.title, product.description, *product.features, *options])


@once
def load_products(file: Any, attributes: Any, encoding: Any) -> tuple[Sequence[Product], Bm25]:
    """A large shop is read once, and from then on comes from the disk as it is needed."""
    read = read_products(file, attributes, encoding)  # a generator, which has not yet begun
    if not is_large(file):
        products = list(read)
        return products, Bm25([searchable(product) for product in products])
    stored = Stored([file, attributes, encoding], map(vars, read), lambda x: Product(**x))
    return stored, Bm25(Stored([str(stored.folder / "values")], map(searchable, stored)))


def places_by_asin(products: Sequence[Product]) -> dict[str, int]:
    asins: Iterable[str] = (product.asin for product in products)
    if isinstance(products, Stored):
        asins = Stored([str(products.folder / "ends.npy")], asins)
    return {asin: i for i, asin in enumerate(asins)}


def goal_of(row: Row, product: Product) -> Goal:
    """A row without `price_upper` gets a limit above the price, always the same one."""
    text = str(cell(row, "instruction", "instruction_text", "question")).strip()
    if not (limit := cell(row, "price_upper", default=0)):
        limit = (product.price // 10 + random.Random(text).randint(1, 4)) * 10
        text = f"{text.rstrip('.')}, and price lower than {limit:.2f} dollars"
    require(re.fullmatch(r"[\d.]+", str(limit)), "price_upper must be a number.")
    wanted = row.get("instruction_attributes", row.get("attributes"))
    chosen = nested(cell(row, "instruction_options", "goal_options", default=[]))
    options = chosen.values() if isinstance(chosen, dict) else as_list(chosen)
    values = [str(x) for x in options if x]
    return Goal(located(text, row), product, texts_of(wanted or []), values, float(limit))


def goal_rows(product: Product) -> list[Row]:
    """The product's own instructions, or else one generated from its attributes and options."""
    if product.instructions or not product.attributes:
        where = f"The instructions of {product.asin}"
        require(all(type(x) is dict for x in product.instructions), f"{where} must be objects.")
        return [Row(x | {"asin": product.asin}, where) for x in product.instructions]
    rng = random.Random(product.asin)
    wanted = rng.sample(product.attributes, min(2, len(product.attributes)))
    options = {name: rng.choice(values) for name, values in product.options.items()}
    traits = ", ".join(wanted + [f"{name} {value}" for name, value in options.items()])
    text = f"find me {product.query or product.title} with: {traits}"
    row = {"asin": product.asin, "instruction": text, "attributes": wanted, "goal_options": options}
    return [Row(row)]


@once
def load_goals(
    file: Any, shop: Any, attributes: Any, encoding: str | None, split: str, holdout: float
) -> list[Goal]:
    products, _ = load_products(shop, attributes, encoding)
    places, rows = places_by_asin(products), read_rows(file, ("asin",), encoding) if file else []

    def goal_if_sold(row: Row) -> Goal | None:
        place = places.get(str(cell(row, "asin")))
        return None if place is None else goal_of(row, products[place])

    if not rows:
        rows = [row for product in products for row in goal_rows(product)]
    elif all(type(x) is list for x in rows[0].values()):
        rows = [  # items_human_ins.json: one object, with a list for each product
            Row({"asin": asin, **goal}, f"{file}, {asin}")
            for asin, goals in rows[0].items()
            for goal in goals
            if isinstance(goal, dict)
        ]
    goals = list(filter(None, map_rows(goal_if_sold, rows, "goal")))
    require(goals, f"{file or shop} gives no goal for these products. Check attributes=FILE.")
    if len(goals) < len(rows) and split == "train":
        print(f"{file}: left out {len(rows) - len(goals)} goals whose product is not in {shop}.")
    return take_split(goals, lambda goal: goal.product.asin, split, holdout)
