"""Short runs. The long one is `python -m tests.chaos`."""

import pytest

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
