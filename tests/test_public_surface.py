from tests.public_surface import breaks, pinned, surface


def test_nothing_public_is_removed_renamed_or_newly_required():
    assert len(pinned()) > 900 and breaks(pinned(), surface()) == []


def test_only_harmless_changes_pass():
    before = {"python run", "python run(data) at 0", "python run(data) is required", "command run --out"}
    harmless = {"python run(more)", "python new", "python new(a) is required", "command new --a is required"}
    assert breaks(before, before - {"python run(data) is required"} | harmless) == []
    assert breaks(before, before - {"command run --out"} | {"command run --to"}) == ["command run --out"]
    for demand in ("python run(more) is required", "command run --out is required"):
        assert breaks(before, before | {demand}) == [demand]
