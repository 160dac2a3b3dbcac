import pytest

from tests.helpers import make_mixture_adata


@pytest.fixture
def input_path(tmp_path):
    path = tmp_path / "in.h5ad"
    make_mixture_adata().write_h5ad(path)
    return path


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.h5ad"
