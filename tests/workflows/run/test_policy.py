"""The plan, on made-up counts and speeds."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from fewsight.encoders.model_facts import ModelFacts
from fewsight.targets.classes import Classes
from fewsight.training.cost_model import Throughput
from fewsight.workflows.run import policy
from fewsight.workflows.run.candidates.base import Situation
from fewsight.workflows.run.candidates.registry import (
    candidates_to_screen,
    candidates_to_train,
    seconds_to_keep,
)
from fewsight.workflows.run.policy import Resources


def model(name, parameters, gflop):
    flops = {size: gflop * 1e9 * (size / 224) ** 2 for size in (224, 168, 112, 84, 56)}
    return ModelFacts(
        name, parameters, 224, flops, is_trainable=True, is_resizable=True, is_convolutional=name == "conv"
    )


def classes(count):
    return Classes([str(index) for index in range(count)])


MODELS = [model("small", 22e6, 12), model("conv", 11e6, 3.6), model("base", 86e6, 46)]
LABELLED = Resources(
    600, Throughput(3e11, 1.5e11), classes(10), pool=9000, labelled=9000, validation=1000, test=3000, bands=3
)
POOL = replace(LABELLED, pool=10_000, labelled=100, validation=0)
TINY = replace(POOL, pool=29, labelled=29, test=8, target=classes(3))


def candidates(resources, models, seconds):
    """Return those to screen, and those to train in ``seconds`` if the first wins the screening."""
    screened = candidates_to_screen(Situation(resources, models, resources.screening_seconds))
    return screened, candidates_to_train(Situation(resources, models, seconds, *screened[:1]))


def plan(resources, models=MODELS):
    screened, trained = candidates(resources, models, 0.7 * resources.seconds)
    sources = [source for candidate in screened for source in candidate.sources]
    return [(source.model.name, source.size) for source in sources], [each.kind for each in trained]


def test_a_tiny_set_compares_frozen_encoders_at_full_size_and_trains_nothing():
    frozen, trained = plan(TINY)
    assert frozen[:3] == [("small", 224), ("conv", 112), ("base", 224)] and trained == []


def test_a_fourth_model_joins_the_fusion_only_if_it_was_named():
    def parts(resources):
        return len(candidates(resources, [*MODELS, model("fourth", 93e6, 35)], 0)[0][0].sources)

    assert (parts(TINY), parts(replace(TINY, has_named_models=True))) == (3, 4)


def test_a_third_model_never_crowds_out_the_finer_view():
    photographs = replace(TINY, pool=350, labelled=350, may_enlarge=True, image_side=512)
    found = set()
    for seconds in range(60, 900, 20):
        resources = replace(photographs, seconds=seconds)
        default, *others = candidates(resources, MODELS, 0)[0]
        found.add((len(default.sources), any(each.kind == "detailed" for each in others)))
    assert (3, False) not in found and {(2, True), (3, True)} <= found


def test_a_fusion_keeps_within_the_size_limit_and_puts_resolution_before_the_pool():
    assert plan(replace(TINY, max_parameters=40e6))[0][:3] == [("small", 224), ("conv", 112), ("small", 224)]
    assert plan(replace(TINY, max_parameters=30e6))[0] == [("small", 224), ("conv", 224)]
    few = replace(POOL, labelled=50, test=50, unlabelled=1000)
    assert plan(paced(few, 120, slowness=1))[0][:2] == [("small", 224), ("conv", 112)]
    assert plan(paced(few, 60, slowness=1))[0][0] == ("small", 168)


def test_a_large_pool_and_the_time_give_the_fusion_a_companion():
    def trained(resources, embedded):
        default = candidates(resources, MODELS, 0)[0][0]
        situation = Situation(resources, MODELS, resources.working_seconds, default, embedded)
        return seconds_to_keep(situation) > 0, [each.kind for each in candidates_to_train(situation)]

    few = replace(POOL, labelled=40, test=50, unlabelled=9960)
    assert trained(paced(few, 600, slowness=1), 3000) == (True, ["companion"])
    assert not trained(paced(few, 120, slowness=1), 1000)[0]
    assert "companion" not in trained(paced(few, 600, slowness=1), 1000)[1]
    with_threshold = paced(replace(few, has_min_recall=True), 600, slowness=1)
    assert "companion" not in trained(with_threshold, 3000)[1] and not trained(with_threshold, 3000)[0]


def test_many_labels_go_to_fine_tuning_and_few_to_the_pool():
    assert plan(LABELLED)[1] == ["companion"]
    assert plan(replace(LABELLED, seconds=3600))[1] == ["fine-tuned", "fine-tuned"]
    assert plan(replace(LABELLED, max_parameters=30e6))[1] == ["fine-tuned", "fine-tuned"]
    assert plan(POOL)[1] == ["distilled"]
    assert plan(replace(POOL, seconds=3600))[1] == ["distilled", "adapted"]


def test_a_size_limit_leaves_large_models_as_teachers():
    assert plan(replace(POOL, max_parameters=1e6)) == ([], ["distilled"])
    assert {name for name, _ in plan(replace(TINY, max_parameters=12e6))[0]} == {"conv"}


def test_without_pretrained_models_it_trains_from_scratch():
    assert plan(POOL, []) == ([], ["self-supervised"]) == plan(TINY, [])
    assert plan(LABELLED, []) == ([], ["supervised"])
    assert plan(replace(LABELLED, pool=100_000), []) == ([], ["supervised", "self-supervised"])


def test_without_labels_one_candidate_takes_all():
    unlabelled = replace(POOL, labelled=0, test=0)
    assert plan(unlabelled) == ([("small", 224)], [])
    assert plan(replace(unlabelled, bands=13)) == ([], ["self-supervised"])


def test_permutation_tests_shrink_to_fit_the_budget():
    assert policy.permutation_test(TINY, 6)[:2] == (199, True)
    assert policy.permutation_test(replace(TINY, seconds=3), 6)[:2] == (99, False)
    many_classes = replace(POOL, labelled=400, target=classes(200))
    assert (
        policy.permutation_test(many_classes, 6).permutations
        == 0
        == policy.permutation_test(LABELLED, 6).seconds
    )
    assert 0 < policy.permutation_test(replace(POOL, seconds=60), 6).seconds <= 3


def test_a_slower_machine_runs_smaller_images():
    slow = replace(POOL, throughput=Throughput(3e10, 3e10))
    assert plan(slow)[0][0][1] < plan(POOL)[0][0][1]


def test_a_model_that_cannot_be_trained_is_only_screened_or_a_teacher():
    frozen_only = [replace(MODELS[0], is_trainable=False)]
    frozen, trained = plan(LABELLED, frozen_only)
    assert {name for name, _ in frozen} == {"small"} and trained == ["distilled"]


@given(
    st.integers(2, 10**6), st.floats(0, 1), st.floats(1, 1e5), st.floats(1e9, 1e14),
    st.sampled_from([1e4, 15e6, float("inf")]), st.sampled_from([1, 3, 13]), st.integers(0, 3),
)  # fmt: skip
def test_any_situation_gets_a_plan_within_its_limits(pool, share, seconds, flops, most, bands, offered):
    labels = int(pool * share)
    held = policy.validation_size(labels)
    counts = (pool, labels - held, held, labels // 4, bands)
    resources = Resources(seconds, Throughput(flops, flops), classes(5), *counts, max_parameters=most)
    screened, trained = candidates(resources, MODELS[:offered], seconds)
    assert screened or trained
    assert len({candidate.key for candidate in screened + trained}) == len(screened + trained)
    for candidate in screened:
        assert resources.scoring_seconds(candidate.sources[0].flops, 0) <= seconds
    for candidate in screened + trained:
        assert held or candidate.kind not in ("fine-tuned", "supervised")
        if candidate.kind != "distilled":
            assert sum(source.model.parameter_count for source in candidate.sources) <= most


def paced(resources, seconds, slowness, start=8.0):
    speed = 1.7e11 / slowness
    pace = policy.Pace(start * slowness, slowness, speed, 1.3 * speed)
    return replace(resources, seconds=seconds, throughput=Throughput(speed, speed), pace=pace)


SMALL = replace(LABELLED, pool=900, labelled=900, validation=100, test=250)


def test_a_short_budget_gives_one_frozen_candidate_with_few_labels():
    resources = paced(SMALL, 20, slowness=1)
    assert plan(resources, MODELS[:1])[0] == [("small", 56)]
    assert policy.final_labels(resources, MODELS[0].flops[56], 150, seconds_left=5) == 150


@given(st.floats(40, 4000), st.floats(0.5, 4), st.sampled_from([SMALL, LABELLED, POOL, TINY]))
def test_what_is_screened_can_be_scored_and_reported_within_the_budget(seconds, slowness, counts):
    resources = paced(counts, seconds * slowness, slowness)
    for candidate in candidates(resources, MODELS, seconds)[0]:
        source = candidate.sources[0]
        flops = sum(resources.frozen_flops(*each) for each in candidate.sources)
        scoring = resources.scoring_seconds(flops, resources.fewest_labels)
        needed = resources.pace.start_seconds + scoring + policy.report_seconds(resources)
        assert needed <= resources.seconds or source.size == 56


def test_spare_time_goes_to_more_labels():
    resources = paced(LABELLED, 300, slowness=1)
    flops = MODELS[0].flops[112]
    labels = policy.final_labels(resources, flops, 1000, seconds_left=150)
    needed = resources.throughput.embedding_seconds(flops, labels - 1000 + resources.test)
    assert 0.85 * 150 < needed + policy.report_seconds(resources, labels) <= 150


def test_a_few_images_get_a_frozen_encoder_however_short_the_budget():
    assert plan(paced(TINY, 1, slowness=3), MODELS[:1])[0] == [("small", 56)]
