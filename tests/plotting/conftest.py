import pytest

import scdensmap as dm
from tests.helpers import make_mixture_adata


@pytest.fixture
def adata():
    return dm.tl.densmap(make_mixture_adata(), maxiter=100, copy=True)
