import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lazydata.base.cache import Cache


def test_threads_share_one_computation_and_a_failure_is_not_kept():
    cache, calls = Cache(), []
    with pytest.raises(ZeroDivisionError):
        cache.load("key", lambda: 1 / 0)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cache.load("key", lambda: calls.append(1)), range(50))) == {None}
    assert calls == [1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_keeps_the_values_and_waits_for_no_thread_of_its_parent():
    cache, begun, finish = Cache(), threading.Event(), threading.Event()
    cache.load("kept", lambda: 1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(cache.load, "slow", lambda: begun.set() or finish.wait())
        begun.wait()
        if not (child := os.fork()):
            os._exit(0 if "slow" not in cache and cache.load("slow", lambda: 2) + cache.get("kept") == 3 else 1)
        finish.set()
    assert os.waitpid(child, 0)[1] == 0
