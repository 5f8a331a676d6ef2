from fewsight.data.transforms.views import VIEW_CHANGES as VIEW_CHANGES
from fewsight.data.transforms.views import ViewChange as ViewChange
