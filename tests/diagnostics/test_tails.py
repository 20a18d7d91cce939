"""`tail_metrics`, against closed forms."""

import numpy as np
import pytest

from keras_clipada import tail_metrics

# A standard normal's mass above 2.698 and above 4.721.
NORMAL_MILD, NORMAL_EXTREME = 3.4883e-3, 1.1710e-6


def exponential_share(reach):
    # Its quartiles are ln(4/3) and ln(4).
    return 1 / (4 * 3**reach)


def test_an_exponential_distribution():
    metrics = tail_metrics(-np.log((np.arange(200_000) + 0.5) / 200_000))
    assert metrics.rho_mild == pytest.approx(
        exponential_share(1.5) / NORMAL_MILD, rel=1e-3
    )
    assert metrics.rho_extreme == pytest.approx(
        exponential_share(3) / NORMAL_EXTREME, rel=2e-3
    )


def test_with_no_outlier_the_interval_is_clopper_pearson_s():
    metrics = tail_metrics(np.linspace(0, 1, 1000))
    upper = (1 - 0.025 ** (1 / 1000)) / NORMAL_EXTREME
    assert metrics.rho_extreme_interval == pytest.approx((0, upper), rel=0.03)


def test_the_intervals_cover_the_truth():
    rng = np.random.default_rng(0)
    intervals = [
        tail_metrics(rng.exponential(size=400)).rho_mild_interval for _ in range(100)
    ]
    truth = exponential_share(1.5) / NORMAL_MILD
    assert sum(low <= truth <= high for low, high in intervals) >= 95
    assert np.median([high / low for low, high in intervals]) < 6


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda rng: abs(rng.standard_t(1.5, 1000)), "The tail is heavy"),
        (lambda rng: rng.normal(size=5000), "no sign"),
        (lambda rng: rng.normal(size=30), "too small"),
        (lambda rng: abs(rng.normal(size=1000)), "too small"),
    ],
)
def test_the_verdict(draw, words):
    assert words in str(tail_metrics(draw(np.random.default_rng(0))))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2], "at least 4"),
        (np.ones((5, 5)), "flat"),
        ([1, 2, np.nan, 4], r"values\[2\]"),
    ],
)
def test_bad_values_are_named(values, message):
    with pytest.raises(ValueError, match=message):
        tail_metrics(values)
