from fewsight.core.messages import counted as counted
from fewsight.core.messages import examples as examples
