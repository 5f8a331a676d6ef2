from fewsight.data.decoding.picture import BACKGROUNDS as BACKGROUNDS
from fewsight.data.decoding.picture import WHITE as WHITE
