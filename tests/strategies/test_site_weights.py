import pytest

from strategies.averaging import site_weights
from strategies.base import Strategy


@pytest.mark.parametrize(
    ("examples", "expected"),
    [
        ((30, 40, 30), (0.3, 0.4, 0.3)),
        ((10**12, 30, 10), (0.5, 0.375, 0.125)),
        ((10**12, 100), (2 / 3, 1 / 3)),
    ],
)
def test_a_claimed_count_cannot_take_over(examples, expected):
    shares = site_weights(
        dict(zip("abc", examples, strict=False)), Strategy.Options(weighting="examples")
    )
    assert list(shares.values()) == pytest.approx(expected)


def test_the_cap_holds_for_any_quorum_and_a_lower_one_is_honoured():
    claims = {"a": 10**9, "b": 1000, "c": 50}
    shares = site_weights(claims, Strategy.Options(weighting="examples"), quorum=2)
    assert shares["a"] / (shares["a"] + shares["c"]) == pytest.approx(0.8)
    shares = site_weights(claims, Strategy.Options(weighting="examples", max_site_share=0.4))
    assert shares == pytest.approx({"a": 0.4, "b": 0.4, "c": 0.2})
