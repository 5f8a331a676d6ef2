from fewsight.data.decoding.files import is_system_fault as is_system_fault
from fewsight.data.decoding.files import raise_if_system_fault as raise_if_system_fault
