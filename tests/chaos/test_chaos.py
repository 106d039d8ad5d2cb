"""Short runs. The long one is `python -m tests.chaos`."""

import pytest

from tests.chaos import witness
from tests.chaos.__main__ import Run


@pytest.mark.postgres
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("front", "seed"), [("postgres", 1), ("pgbouncer", 2)])
@pytest.mark.slow
def test_three_hosts_lose_and_repeat_nothing_when_killed_frozen_and_cut_off(
    request, tmp_path, postgres, postgres_url, front, seed
):
    hosts_url = request.getfixturevalue(f"{front}_url")
    summary, problems = Run(tmp_path, postgres, postgres_url, hosts_url, seed, 2).play(3)
    assert problems == []
    assert summary["faults"] == {"kill": 1, "freeze": 1, "restart": 1}
    assert summary["writes"]["lease"] > 3 and summary["calls"]["prompt ok"] >= 12
    assert summary["writes refused"] and summary["granted"]


@pytest.mark.parametrize(
    ("changes", "is_caught"),
    [
        ([("all", 1, 2, "ok")], False),
        ([("all", 1, 2, "ok"), ("deny", 3, 4, "ok")], True),
        ([("all", 1, 2, "ok"), ("read", 3, 4, "ok")], True),
        ([("all", 1, 2, "ok"), ("deny", 3, 21, "ok")], False),
        ([("all", 1, 4, "ok"), ("deny", 2, 3, "ok")], False),
        ([("deny", 1, 2, "ok"), ("all", 20.5, 30, "ok")], False),
        ([("deny", 1, 2, "ok"), ("all", 22, 23, "ok")], True),
        ([("deny", 1, 2, "ok"), ("all", 3, 4, "store_failed")], True),
    ],
)
def test_the_judge_catches_a_grant_that_no_policy_in_force_or_in_flight_allows(changes, is_caught):
    calls = [
        dict(zip(("policy", "time", "ended", "outcome"), change, strict=True), message="")
        for change in changes
    ]
    grant = witness.Decision(asked=20, answered=21, title="Write", granted=True)
    assert bool(list(witness.served_problems(calls, [], [], [grant]))) == is_caught
