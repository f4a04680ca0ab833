"""Which releases of Firecracker a worker keeps."""

import runpy

from control import PLAYBOOKS

FILTERS = "roles/coppice_firecracker/filter_plugins/coppice_firecracker_filters.py"
choice = runpy.run_path(str(PLAYBOOKS / FILTERS))["choice"]
FOUND = ["1.12.1 v6.0.0", "1.13.2 v8.0.0", "1.14.2 v8.0.0", "1.16.2 v11.0.0"]


def test_an_upgrade_keeps_1_12_for_snapshots_of_either_kind_of_class() -> None:
    for needed in ["6.0", "6.0+1.12"]:
        assert choice(FOUND, "1.16.2", [needed])["kept"] == ["1.16.2", "1.12.1"]
    assert choice(FOUND, "1.16.2", [])["kept"] == ["1.16.2"]


def test_releases_that_print_one_format_are_told_apart() -> None:
    for needed in ["8.0", "8.0+1.13"]:
        assert choice(FOUND, "1.14.2", [needed])["kept"] == ["1.14.2", "1.13.2"]
    assert choice(FOUND[2:], "1.14.2", ["8.0+1.13"])["lacking"] == ["8.0+1.13"]


def test_a_patch_release_replaces_the_one_before() -> None:
    plan = choice([*FOUND[2:3], "1.14.4 v8.0.0"], "1.14.4", ["8.0", "8.0+1.14"])
    assert (plan["kept"], plan["spare"]) == (["1.14.4"], ["1.14.2"])
