"""Inputs that `make fuzz` found, each run through the target that found it."""

import json

import pytest

from dra_driver.agent.ledger import format as grant_format
from tests import fuzz


def _without_name(grant):
    del grant["holdings"][0]["device"]["attributes"]["rdmaDevice"]


@pytest.mark.parametrize(
    "damage",
    [
        _without_name,
        lambda grant: grant["holdings"][0].update(unit=7),
        lambda grant: grant["holdings"][0]["device"].update(name=[]),
        lambda grant: grant["holdings"][0]["device"].update(netdevs="ib0"),
        lambda grant: grant["holdings"][0]["device"]["attributes"].update(ifName={}),
    ],
)
def test_a_grant_with_a_true_checksum_and_the_wrong_shape_is_refused(damage):
    grant = json.loads(fuzz.seeds("grant")[0])
    assert grant_format.decode(fuzz.with_checksum(json.dumps(grant).encode()))
    damage(grant)
    with pytest.raises(ValueError, match=r"not a grant|has no rdmaDevice"):
        grant_format.decode(fuzz.with_checksum(json.dumps(grant).encode()))
