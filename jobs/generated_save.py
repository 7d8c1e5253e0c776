"""A save larger than any machine: each shard's rows are made on a worker. usage: generated_save.py OUT [SHARDS]

ray job submit --working-dir jobs -- python generated_save.py s3://my-datasets/noise 10000
"""

import sys
from collections.abc import Iterator

import numpy as np

import dsio


def make_rows(shard: int) -> Iterator[dict[str, object]]:
    random = np.random.default_rng(shard)
    for number in range(1000):
        yield {"id": 1000 * shard + number, "signal": random.random((random.integers(10, 50), 64), np.float32)}


if __name__ == "__main__":
    rows = dsio.generate(make_rows, shards=range(int(sys.argv[2]) if len(sys.argv) > 2 else 1000))
    features = dsio.Features({"signal": dsio.Array2D((None, 64), "float32")})
    print(dsio.save_to_disk(rows, sys.argv[1], features=features, progress=True).splits)
