from fewsight.data.rasters.georeference import bounds as bounds
from fewsight.data.rasters.georeference import in_pixels_of as in_pixels_of
from fewsight.data.rasters.georeference import pixel_side as pixel_side
