import numpy as np
import pytest

from tensorize import TensorizeError
from tensorize.decoding.sampling import Sampler

SHARES = np.array([0.05, 0.4, 0.25, 0.0, 0.2, 0.1])


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 0, "top_k": 3}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0, 0]),
        ({"temperature": 1}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"top_k": 2}, [0, 0.4, 0.25, 0, 0, 0]),
        ({"top_k": 99}, SHARES),
        ({"top_p": 0.7}, [0, 0.4, 0.25, 0, 0.2, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0.25, 0, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_they_should(options, weights):
    sample, wanted = Sampler(seed=0, **options), np.divide(weights, np.sum(weights))
    with np.errstate(divide="ignore"):
        logits = np.log(SHARES).astype("float32")
    found = np.bincount([sample(logits) for _ in range(3000)], minlength=6) / 3000
    np.testing.assert_allclose(found, wanted, atol=0.03)
    assert not found[wanted == 0].any()


def test_a_flat_distribution_s_nucleus_reaches_beyond_the_first_look():
    sample, logits = Sampler(top_p=0.5, seed=0), np.linspace(0, -0.01, 2000, dtype="float32")
    assert 950 < max(sample(logits) for _ in range(500)) < 1000


def test_a_seed_repeats_the_draws():
    def draws(seed):
        sample = Sampler(1, seed=seed)
        return [sample(np.zeros(100, "float32")) for _ in range(20)]

    assert draws(1) == draws(1) != draws(2) and draws(None) != draws(None)


def test_a_logit_that_is_no_number_is_an_error():
    with pytest.raises(TensorizeError, match="nan"):
        Sampler()(np.array([1, np.nan, 2], "float32"))
