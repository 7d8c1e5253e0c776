"""Runs the code of docs/trainers.md in the current folder, with a model that records its rows and crashes once."""

import json
import re
from pathlib import Path

import torch

import dsio

PAGE = Path(__file__).parents[2] / "docs/trainers.md"
SAVE_EVERY = 11


def save_dataset(folder, rows):
    dsio.save_to_disk([{"x": n, "y": 2 * n} for n in range(rows)], folder / "my-dataset")


def run_recipe(heading):
    """Run the recipe under this heading. The first run crashes after it has made one step beyond its checkpoint."""
    page, folder, names = PAGE.read_text(), Path.cwd(), {"__name__": "__main__"}
    start, recipe = (
        re.search(r"```py\n(.*?)```", text, re.DOTALL)[1] for text in (page, page.split(f"\n## {heading}\n")[1])
    )
    exec(start, names)

    class Model(names["Model"]):
        def forward(self, x, y):
            log = folder / f"steps-{torch.distributed.get_rank()}.jsonl"
            with log.open("a") as file:
                crashes = len(log.read_text().splitlines()) == SAVE_EVERY + 1
                file.write(json.dumps(None if crashes else x.tolist()) + "\n")  # Ray Train replaces `print`.
            if crashes:
                torch.distributed.barrier()  # Otherwise the other rank might be ended before it gets here.
                raise InterruptedError
            return super().forward(x, y)

    exec(recipe, names | {"Model": Model, "SAVE_EVERY": SAVE_EVERY})


def steps_of(folder, rank):
    """Return the rows of each step that counts. The step that the crash has undone must have come again."""
    steps = [json.loads(line) for line in (folder / f"steps-{rank}.jsonl").read_text().splitlines()]
    undone, crash, again = steps[SAVE_EVERY : SAVE_EVERY + 3]
    assert (crash, again) == (None, undone)
    return steps[:SAVE_EVERY] + steps[SAVE_EVERY + 2 :]
