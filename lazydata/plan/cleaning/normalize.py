"""The stage that puts texts into one of Unicode's normal forms."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lazydata.order.chunk import Chunk
from lazydata.order.lane import Lane
from lazydata.order.stage import Edit
from lazydata.order.stages.transform import Made
from lazydata.plan.cleaning.step import TextStep
from lazydata.text.cleaning.forms import normalized


@dataclass(frozen=True)
class Normalize(TextStep):
    form: str

    name = "normalize"
    takes_running_text = True

    def edit(self) -> Edit:
        return Edit(self.text, [self.form], moves_tokens=self.form != "NFC")

    def prepare(self) -> None:
        normalized(pa.array(["a"], pa.large_string()), self.form)

    def apply(self, rows: Chunk, lane: Lane) -> Made:
        return Made(self.with_texts(rows.data, normalized(self.texts(rows), self.form)), np.arange(len(rows)))
