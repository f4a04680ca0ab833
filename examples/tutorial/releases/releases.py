"""Finds a project's latest release. It has a bug, which the tutorial fixes."""

from packaging.version import Version


def latest(versions: list[str]) -> str:
    """The highest of the versions that are not pre-releases."""
    stable = [version for version in versions if not Version(version).is_prerelease]
    return max(stable)
