from fewsight.data.rasters.opening import sidecars_of as sidecars_of
