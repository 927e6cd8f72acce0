import numpy as np
import pyarrow as pa
from scipy.stats import kstest

from cfspark.kernels.hashing import draw_uniform, hash_bytes, mix_bits, seed_hashes


def test_mix_bits_matches_the_published_first_output_of_splitmix64():
    assert mix_bits(np.zeros(1, np.uint64)).tolist() == [0xE220A8397B1DCDAF]


def test_hash_depends_only_on_the_bytes():
    texts = pa.array(["", "7", "07", "é", "7"])
    hashes = hash_bytes(texts).tolist()
    assert len(set(hashes)) == 4
    assert hashes[1] == hashes[4]
    assert hash_bytes(texts[2:4]).tolist() == hashes[2:4]
    assert hash_bytes(texts[:0]).tolist() == []


def test_sequential_ids_give_uniform_variates_uncorrelated_across_seeds():
    hashes = hash_bytes(pa.array(map(str, range(20_000))))
    first, second = draw_uniform(seed_hashes(hashes, 0)), draw_uniform(seed_hashes(hashes, -1))
    assert kstest(first, "uniform").pvalue > 0.001
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
