"""Order 2. A failure here means that its batches or cursors have changed, which breaks users' checkpoints.

To add a pin, run this file. It leaves the recorded ones as they are.
"""

import json
import zlib
from itertools import islice
from unittest import mock

import pytest

import lazydata as ld
from golden_cases import CASES, EXPECTED, expected, legs, state_of

pytestmark = pytest.mark.xdist_group("golden-2")

# The corpus is small enough to be held in memory, so a shuffled case is also read as a large one would be.
PINS = [*CASES, *(f"{name}, in blocks" for name in CASES)]


def run_of(pin):
    name, _, in_blocks = pin.partition(", ")
    loader = CASES[name](order=2)
    if in_blocks and "shuffle" not in json.dumps(state_of(loader)["recipe"]):
        return None
    with mock.patch("lazydata.order.in_memory._FILE_BYTES", 1 << 40) if in_blocks else mock.MagicMock():
        return [[leg["digest"], leg["state"]["checksum"]] for leg in legs(loader, [5, 25])]


@pytest.mark.parametrize("pin", expected("order_2"))
def test_batches_and_cursors(pin):
    assert run_of(pin) == expected("order_2")[pin]


@pytest.mark.parametrize(("window", "pinned"), [(0, [2026027057, 1216075634]), (5, [3241748483, 4225444947])])
def test_many_small_files(tmp_path, window, pinned):
    for file in range(600):
        (tmp_path / f"{file:03}.txt").write_bytes(b"".join(b"%d %d\n" % (file, row) for row in range(file % 5)))
    rows = ld.source(tmp_path)
    loader = (rows.shuffle(window) if window else rows).batches(8, lanes=2, order=2)
    texts = [batch["text"] for batch in islice(loader, 100)]
    assert [zlib.crc32(json.dumps(texts).encode()), state_of(loader)["checksum"]] == pinned


def test_every_case_has_a_record():
    assert set(CASES) <= set(expected("order_2"))


if __name__ == "__main__":
    runs = {pin: expected("order_2").get(pin) or run_of(pin) for pin in PINS}
    lines = ",\n".join(f"{json.dumps(pin)}: {json.dumps(run)}" for pin, run in runs.items() if run)
    (EXPECTED / "order_2.json").write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
