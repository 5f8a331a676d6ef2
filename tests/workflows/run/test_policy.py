"""The plan, on made-up counts and speeds."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from fewsight.workflows.run import policy
from fewsight.workflows.run.policy import Offer, Resources


def offer(name, parameters, gflop):
    return Offer(
        name, parameters, {size: gflop * 1e9 * (size / 224) ** 2 for size in (224, 168, 112, 84, 56)}
    )


OFFERS = [offer("small", 22e6, 12), offer("conv", 11e6, 3.6), offer("base", 86e6, 46)]
LABELLED = Resources(600, 9000, 9000, 1000, 3000, 10, 3, quick_flops=3e11, exact_flops=1.5e11)
POOL = replace(LABELLED, pool=10_000, labelled=100, validation=0)
TINY = replace(POOL, pool=29, labelled=29, test=8, classes=3)


def plan(resources, offers=OFFERS):
    options = policy.frozen_options(resources, offers)
    trained = policy.challengers(resources, offers, options[0] if options else None, 0.7 * resources.seconds)
    return [(option.offer.name, option.size) for option in options], [
        challenger.kind for challenger in trained
    ]


def test_a_tiny_set_compares_frozen_encoders_at_full_size_and_trains_nothing():
    frozen, trained = plan(TINY)
    assert {("small", 224), ("base", 224), ("conv", 224)} <= set(frozen) and trained == []


def test_many_labels_go_to_fine_tuning_and_few_to_the_pool():
    assert plan(LABELLED)[1] == ["fine-tuned", "fine-tuned"]
    assert plan(POOL)[1] == ["distilled"]
    assert plan(replace(POOL, seconds=3600))[1] == ["distilled", "adapted"]


def test_a_size_limit_leaves_large_models_as_teachers():
    assert plan(replace(POOL, max_parameters=1e6)) == ([], ["distilled"])
    assert {name for name, _ in plan(replace(TINY, max_parameters=12e6))[0]} == {"conv"}


def test_without_released_models_it_trains_from_scratch():
    assert plan(POOL, []) == ([], ["self-supervised"]) == plan(TINY, [])
    assert plan(LABELLED, []) == ([], ["supervised"])
    assert plan(replace(LABELLED, pool=100_000), []) == ([], ["supervised", "self-supervised"])


def test_without_labels_one_candidate_takes_all():
    unlabelled = replace(POOL, labelled=0, test=0)
    assert plan(unlabelled) == ([("small", 224)], [])
    assert plan(replace(unlabelled, bands=13)) == ([], ["self-supervised"])


def test_permutation_tests_shrink_to_fit_the_budget():
    assert policy.permutation_test(TINY, 6)[:2] == (199, True)
    many_classes = replace(POOL, labelled=400, classes=200)
    assert (
        policy.permutation_test(many_classes, 6).permutations
        == 0
        == policy.permutation_test(LABELLED, 6).seconds
    )
    assert 0 < policy.permutation_test(replace(POOL, seconds=60), 6).seconds <= 3


def test_a_slower_machine_runs_smaller_images():
    slow = replace(POOL, quick_flops=3e10, exact_flops=3e10)
    assert plan(slow)[0][0][1] < plan(POOL)[0][0][1]


@given(
    st.integers(2, 10**6), st.floats(0, 1), st.floats(1, 1e5), st.floats(1e9, 1e14),
    st.sampled_from([1e4, 15e6, float("inf")]), st.sampled_from([1, 3, 13]), st.integers(0, 3),
)  # fmt: skip
def test_any_situation_gets_a_plan_within_its_limits(pool, share, seconds, flops, most, bands, offered):
    labels = int(pool * share)
    held = policy.validation_size(labels)
    resources = Resources(seconds, pool, labels - held, held, labels // 4, 5, bands, flops, flops, most)
    options = policy.frozen_options(resources, OFFERS[:offered])
    challengers = policy.challengers(resources, OFFERS[:offered], options[0] if options else None, seconds)
    assert options or challengers
    for option in options:
        assert option.offer.parameters <= most and resources.scoring_seconds(option.flops, 0) <= seconds
    for kind, source in challengers:
        assert held or kind not in ("fine-tuned", "supervised")
        assert kind == "distilled" or source is None or source.offer.parameters <= most
