from fewsight.core.messages import Notice as Notice
from fewsight.core.messages import as_notice as as_notice
from fewsight.core.messages import shareable_lines as shareable_lines
