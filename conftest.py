import matplotlib.pyplot as plt
import pytest

plt.switch_backend("agg")

# These modules wrap functions whose examples already run where they are defined.
collect_ignore = [f"src/scdensmap/{name}.py" for name in ("pp", "tl", "pl")]


@pytest.fixture(autouse=True)
def _figure_cleanup():
    yield
    plt.close("all")
