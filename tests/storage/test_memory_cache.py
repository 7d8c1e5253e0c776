"""Each cache keeps to its own limits, and all caches together keep to the budget of the process."""

import multiprocessing
import threading

import pytest

from dsio.storage.memory_cache import LruCache, MemoryBudget, SharedCalls
from dsio.storage.parallel import in_threads


@pytest.fixture(autouse=True)
def small_budget(monkeypatch):
    monkeypatch.setattr("dsio.storage.memory_cache.BUDGET", MemoryBudget(100))


def keys_of(cache):
    return [key for key in range(20) if cache.get(key)]


@pytest.mark.parametrize("limit", [{"max_bytes": 25}, {"max_items": 2}], ids=str)
def test_the_least_recently_used_entry_is_evicted(limit):
    cache = LruCache(**limit)
    cache.put(0, "a", 10)
    cache.put(1, "b", 10)
    cache.get(0)
    cache.put(2, "c", 10)
    assert keys_of(cache) == [0, 2]


def test_the_last_entry_may_exceed_the_limit_of_its_cache():
    cache = LruCache(5)
    cache.put(0, "a", 10)
    assert keys_of(cache) == [0]


def test_the_largest_cache_gives_way_when_the_budget_is_full():
    large, small = LruCache(), LruCache()
    for key in range(10):
        large.put(key, "a", 10)
    for key in range(3):
        small.put(key, "b", 10)
    assert (keys_of(large), keys_of(small)) == (list(range(3, 10)), [0, 1, 2])


def test_memory_that_was_freed_does_not_count():
    cache = LruCache()
    for key in range(10):
        LruCache().put(0, "collected", 10)
        cache.put(key, "a", 5)
        cache.put("other", "removed", 20)
        cache.pop("other")
    assert keys_of(cache) == list(range(10))


def test_threads_leave_the_sizes_right():
    caches = [LruCache(60) for _ in range(3)]

    def use(seed):
        for number in range(20_000):
            caches[(seed + number) % 3].put(number % 20, "a", 10)
            caches[number % 3].pop(seed * number % 20)

    list(in_threads(use, range(4)))
    assert [cache.size for cache in caches] == [10 * len(keys_of(cache)) for cache in caches]


def assert_passes_in_a_forked_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(30)
    child.kill()  # A child that waits for one of the parent's threads would never end.
    assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_keeps_the_entries_and_the_budget():
    cache = LruCache()
    for key in range(10):
        cache.put(key, "parent", 10)

    def check():
        assert cache.get(0) == "parent"
        cache.put(10, "child", 10)
        assert keys_of(cache) == [0, *range(2, 11)]

    assert_passes_in_a_forked_child(check)
    assert keys_of(cache) == list(range(10))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_a_call_that_its_parent_began():
    calls, may_finish = SharedCalls(100), threading.Event()
    running = calls.begin("key", lambda: may_finish.wait() and "parent", 10)

    def check():
        own = calls.begin("key", lambda: "child", 10)
        assert own.result(10) == "child"
        assert calls.begin("key", lambda: "again", 10) is own

    try:
        assert_passes_in_a_forked_child(check)
        assert calls.begin("key", lambda: "again", 10) is running
    finally:
        may_finish.set()
    assert running.result(10) == "parent"
