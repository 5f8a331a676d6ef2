import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit, show_training


def command(
    data: options.Data,
    out: options.OutFolder,
    labelled: options.Labelled = None,
    test: options.Test = None,
    budget: options.Budget = None,
    recipe: options.Recipe = None,
    bands: options.Bands = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """The main job: images in; a trained encoder, a classifier and a report out. Repeat it to carry on."""
    arguments = dict(locals())
    del arguments["as_json"]
    emit(fewsight.run(**arguments), as_json, show_training)
