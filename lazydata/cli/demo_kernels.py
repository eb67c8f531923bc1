"""Fills the cache with the kernels that `lazydata demo` needs."""

from lazydata.tasks.sop import SOP
from lazydata.text.backend import trained_wordpiece

if __name__ == "__main__":
    SOP(trained_wordpiece(["a"], 10, ["[UNK]", "[CLS]", "[SEP]", "[MASK]"])).prepare()
