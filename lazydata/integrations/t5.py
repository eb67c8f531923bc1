"""Another name for `ld.accept_packed`, which also feeds the batches of `ld.Seq2Seq(..., pack=True)` to a T5."""

from lazydata.integrations.packed.accepting import accept_packed

__all__ = ["accept_packed"]
