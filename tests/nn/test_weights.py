import pytest
import torch
from safetensors.torch import load_file

from fewsight import FewsightError
from fewsight.nn.weights import read_tensors, write_tensors

KINDS = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def layouts(values):
    return {
        "plain": values,
        "channels last": values.contiguous(memory_format=torch.channels_last),
        "strided": values[1:, ::2].mT,
        "one of a column": values[:1, 1, 1, 1],
        "expanded": values[0, 0, 0, :1].expand(3),
        "scalar": values[1, 1, 1, 1],
        'empty "é"': values[:0],
    }


def test_the_library_reads_every_type_and_layout_as_it_was(tmp_path):
    values = torch.randint(0, 100, (2, 3, 5, 7), generator=torch.Generator().manual_seed(0))
    tensors = {
        f"{name} {kind}": tensor
        for kind in KINDS
        for name, tensor in layouts(values.to(getattr(torch, kind))).items()
    }
    write_tensors(tmp_path / "file", tensors, {"note": "é\n"})
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
    assert read_tensors(tmp_path / "file", "")[1] == {"note": "é\n"}


def test_a_type_that_the_format_lacks_is_named_and_the_old_file_stays(tmp_path):
    write_tensors(tmp_path / "file", {"gain": torch.nn.Parameter(torch.ones(2))}, {})
    with pytest.raises(FewsightError, match=r"phase cannot be saved.*complex128"):
        write_tensors(tmp_path / "file", {"phase": torch.ones(2, dtype=torch.complex128)}, {})
    assert load_file(tmp_path / "file")["gain"].tolist() == [1, 1]
