"""Random token sequences that share prefixes."""

import numpy as np

VOCAB = 101


def random_sequences(rng, depth, *, trees=2, branches=3, longest_node=9, vocab=VOCAB):
    """Shuffled root-to-leaf paths of random trees, with a duplicate and a proper prefix among them if depth > 0."""

    def grow(prefix, levels):
        path = prefix + rng.integers(vocab, size=rng.integers(1, longest_node + 1)).tolist()
        if not levels:
            return [path]
        # The first child reaches the full depth; the others may end early.
        depths = [levels - 1, *rng.integers(levels, size=rng.integers(1, branches))]
        return [leaf for below in depths for leaf in grow(path, below)]

    sequences = [leaf for _ in range(trees) for leaf in grow([], depth)]
    if depth:
        sequences += [list(sequences[0]), sequences[-1][: rng.integers(1, len(sequences[-1]))]]
    return [sequences[index] for index in rng.permutation(len(sequences))]


def distinct_prefixes(sequences):
    return {tuple(sequence[:length]) for sequence in sequences for length in range(1, len(sequence) + 1)}


def visibility(forest):
    """[T, T]: whether a row comes at or before another in any of the sequences."""
    mask = np.zeros((len(forest.tokens),) * 2, bool)
    for rows in forest.rows:
        mask[np.ix_(rows, rows)] |= np.tri(len(rows), dtype=bool)
    return mask
