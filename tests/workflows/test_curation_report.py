import numpy as np

import fewsight


def test_the_page_says_when_a_subset_has_lost_a_class(tmp_path):
    """One class is a single tight cluster, and the others are spread wide."""
    rng = np.random.default_rng(0)
    features = np.concatenate([1 + 1e-3 * rng.normal(size=(60, 8)), rng.normal(size=(40, 8))])
    labels = ["forest", "lake"] * 30 + ["town"] * 40
    np.savez(tmp_path / "pool.npz", features=features, labels=labels)
    result = fewsight.curate(tmp_path / "pool.npz", 8, tmp_path / "subset.csv")
    lost = {"forest", "lake"} - result.subsets[0].classes.keys()
    page = result.report.read_text("utf-8")
    assert lost and f"no image of {', '.join(sorted(lost))}." in page and "less even" in page
    even = fewsight.curate(tmp_path / "pool.npz", 9, tmp_path / "even.csv", method="stratified")
    assert "no image of" not in (page := even.report.read_text("utf-8")) and "less even" not in page
