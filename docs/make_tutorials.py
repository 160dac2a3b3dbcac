"""Execute tutorials and store their outputs: `python docs/make_tutorials.py tutorials/*.ipynb`."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

for path in map(Path, sys.argv[1:]):
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": path.parent}}
    NotebookClient(notebook, record_timing=False, resources=resources).execute()
    for cell in notebook.cells:
        # Standard error holds progress bars and warnings, which depend on the machine.
        for output in [item for item in cell.get("outputs", []) if item.get("name") == "stderr"]:
            if "Warning" in output.text:
                print(f"{path.name}: {output.text}", file=sys.stderr)
            cell.outputs.remove(output)
    nbformat.write(notebook, path)
