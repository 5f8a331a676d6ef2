from fewsight.data.splits import groups_across as groups_across
