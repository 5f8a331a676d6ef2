from fewsight.core.outputs import FOLDER_LEDGER as FOLDER_LEDGER
from fewsight.core.outputs import Ledger as Ledger
from fewsight.core.outputs import file_hash as file_hash
