from fewsight.data.layouts.own_tables import apply_rounds as apply_rounds
from fewsight.data.layouts.own_tables import rounds_beside as rounds_beside
from fewsight.data.layouts.own_tables import tables_beside as tables_beside
