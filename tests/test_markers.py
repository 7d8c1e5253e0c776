from pathlib import Path

from tests.support.markers import BY_LOCATION


def exists(location):
    file, _, function = location.partition("::")
    path = Path(__file__).parent / file
    return path.is_file() and (not function or f"def {function}(" in path.read_text(encoding="utf-8"))


def test_every_marked_location_exists():
    """A renamed slow test would otherwise join the fast tier unnoticed."""
    stale = [location for listed in BY_LOCATION.values() for location in listed if not exists(location)]
    assert not stale, "update tests/support/markers.py"
