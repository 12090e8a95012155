import numpy as np
import pytest

from workers.checksum import checksum

# From the reference implementation, for the bytes 0, 1, 2... with their count as the seed.
KNOWN = {
    0: 0xEF46DB3751D8E999,
    3: 0x6479F041266E76D0,
    15: 0x0DEFA20C973E3621,
    32: 0x35DEE9A72EF74939,
    111: 0x55997E237C05E150,
}


@pytest.mark.parametrize("size", KNOWN)
def test_it_is_xxh64(size):
    assert checksum(np.arange(size, dtype=np.uint8), seed=size) == KNOWN[size]
