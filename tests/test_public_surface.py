import difflib

from tests.support import surface


def test_the_public_surface_matches_its_snapshot():
    expected, found = surface.SNAPSHOT.read_text(encoding="utf-8"), surface.describe()
    changes = "\n".join(
        difflib.unified_diff(expected.splitlines(), found.splitlines(), "snapshot", "code", lineterm="")
    )
    assert not changes, (
        f"{changes}\n\nIf this change is intended, run `{surface.REGENERATE}` and describe it in CHANGELOG.md."
    )
