import tracemalloc

import numpy as np

from fsljax.methods.coverage import cover


def test_the_choice_is_that_of_a_plain_greedy_search():
    rng = np.random.default_rng(0)
    x, labelled = (rng.normal(size=(rows, 5)).astype(np.float32) for rows in (40, 3))
    weights = rng.random(40)
    bandwidth = np.mean([np.sum((a - b) ** 2) for a in x for b in x])

    def coverage(known):
        nearest = [min(np.sum((row - other) ** 2) for other in known) for row in x]
        return weights @ np.exp(-np.array(nearest) / bandwidth)

    expected = []
    for _ in range(8):
        others = [i for i in range(len(x)) if i not in expected]
        expected.append(max(others, key=lambda i: coverage([*labelled, *x[expected], x[i]])))
    assert cover(x, weights, labelled, 8).tolist() == expected


def test_no_row_is_chosen_twice_even_if_all_are_the_same():
    x, among = np.ones((400, 3), np.float32), np.arange(0, 400, 2)
    assert sorted(cover(x, np.zeros(400), x[:0], 1000, among)) == among.tolist()


def test_a_few_doubtful_rows_are_found_among_many_without_memory_for_all_pairs():
    x = np.random.default_rng(0).normal(size=(50_000, 4)).astype(np.float32)
    weights = np.full(len(x), 1e-5)
    x[:30] += 10
    weights[:30] = 1
    tracemalloc.start()
    chosen = cover(x, weights, x[:0], 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert chosen[0] < 30
    assert peak < 50e6
