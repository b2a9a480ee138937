"""--data that is no single file: a name on the Hugging Face Hub, or a folder of a data set."""

import re
from pathlib import Path
from typing import Any

from shared.errors import UserError, describe, import_extra, require

NAMED = re.compile(r"(?P<place>.+?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w.:%\[\]+-]+))?")
HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+(?<!\.json|\.gzip)(?<!\.jsonl)(?<!\.[ct]sv|\.txt)")
SPLITS = {"train": ["train"], "validation": ["validation", "valid", "val", "test", "dev"]}


def is_dataset(name: str) -> bool:
    named = NAMED.fullmatch(name)
    place = named["place"] if named else name
    on_hub = HUB_NAME.fullmatch(place) and not place.endswith((".parquet", ".gz"))
    return Path(place).is_dir() or bool(on_hub and not Path(place).parent.exists())


def dataset_records(name: str, purpose: str) -> list[dict[str, Any]]:
    """`name` is PLACE[:CONFIG][@SPLIT]. Without a split, `purpose` chooses among SPLITS."""
    datasets, named = import_extra("datasets", "datasets"), NAMED.fullmatch(name)
    assert named
    place, config, split = named.groups()
    try:
        if any(Path(place, mark).exists() for mark in ("state.json", "dataset_dict.json")):
            require(not config, f"{place} was written by save_to_disk, and has no configs.")
            data = datasets.load_from_disk(place)
        else:
            data = datasets.load_dataset(place, config, split=split)
            split = None
    except UserError:
        raise
    except Exception as error:  # the Hub's, the network's and each format's own
        raise UserError(f"Cannot load {name} ({describe(error)[:300]}).") from error
    if isinstance(data, dict):
        usual = SPLITS[purpose] + (list(data) if len(data) == 1 else [])
        chosen = next((x for x in ([split] if split else usual) if x in data), None)
        require(chosen, f"{place} has the splits {', '.join(data)}. Name one, as {place}@SPLIT.")
        print(f"{name}: reading the split {chosen}", flush=True)
        data = data[chosen]
    else:
        require(not split, f"{place} holds one split only. Leave out @{split}.")
    return data.to_list()
