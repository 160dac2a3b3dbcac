"""Objects with results, and a parser for the pages that are written from them."""

from base64 import b64decode
from functools import cache
from html.parser import HTMLParser
from io import BytesIO
from urllib.parse import unquote
from xml.etree import ElementTree
from zipfile import ZipFile

import numpy as np
import pandas as pd

import scdensmap as dm
from tests.helpers import make_adata

HOSTILE_LABELS = ["=1+1", "<script>alert(1)</script>", '$\\x$ & "β" 细胞\x01']
SAMPLE_COUNT = 4
CELL_COUNT = 40


class Page(HTMLParser):
    """The text, the findings and the embedded files of a report."""

    def __init__(self, path):
        super().__init__()
        self.size, self.text, self.tags = path.stat().st_size, "", []
        self.verdicts, self.sentences, self.images, self._files = {}, {}, [], {}
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        self.tags.append(tag)
        if tag == "li":
            self._verdict = attributes.get("class")
        elif tag == "strong":
            self._finding_start = len(self.text)
        elif tag == "img":
            self.images.append(ElementTree.fromstring(unquote(attributes["src"].partition(",")[2])))
        elif "download" in attributes:
            self._files[attributes["download"]] = b64decode(attributes["href"].partition(",")[2])

    def handle_endtag(self, tag):
        if tag == "strong":
            self._subject = self.text[self._finding_start :]
        elif tag == "li" and self._verdict:
            self.verdicts[self._subject] = self._verdict
            self.sentences[self._subject] = " ".join(self.text[self._finding_start :].split())

    def handle_data(self, data):
        self.text += data

    def read_table(self, stem):
        content = self._files.get(f"{stem}.tsv")
        if content is None:
            content = ZipFile(BytesIO(self._files[f"{stem}.zip"])).read(f"{stem}.tsv")
        return pd.read_csv(BytesIO(content), sep="\t", encoding="utf-8-sig")


def write_page(adata, directory, **options):
    path = directory / "report.html"
    dm.write_report(adata, path, **options)
    return Page(path)


def make_study(ratio_by_group):
    """Return points for each group, condition and donor, with these true ratios of spreads."""
    levels = list(ratio_by_group), ["ctrl", "stim"], range(SAMPLE_COUNT), range(CELL_COUNT)
    obs = pd.MultiIndex.from_product(levels, names=["group", "condition", "donor", "cell"])
    obs = obs.to_frame(index=False).drop(columns="cell")
    spreads = np.where(obs["condition"] == "stim", obs["group"].map(ratio_by_group), 1)
    points = np.random.default_rng(0).normal(size=(len(obs), 10)) * spreads[:, None]
    return make_adata(points, **{name: column.to_numpy() for name, column in obs.items()})


def compare_conditions(adata, **options):
    options = {"sample_key": "donor", "use_rep": "X_pca", "reference": "ctrl"} | options
    dm.tl.variability(adata, "group", condition_key="condition", **options)
    return adata


@cache
def _make_cached_hostile_study():
    adata = compare_conditions(make_study(dict(zip(HOSTILE_LABELS, [1.5, 1, 0.7], strict=True))))
    dm.pp.neighbors(adata)
    dm.tl.densmap(adata, maxiter=20)
    return adata


def make_hostile_study():
    """Return a comparison and an embedding whose labels are markup and formulas."""
    return _make_cached_hostile_study().copy()
