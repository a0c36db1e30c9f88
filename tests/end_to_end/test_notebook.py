"""The notebook in the docs runs on a real kernel, from sweep to data frame to plot."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.end_to_end.support import LEAN_RAY, REPOSITORY
from tests.orchestrator.tracking.support import add_empty_store

CHECK = """
test = torch.utils.data.default_collate(rows[640:])
print((model(**test)["logits"].argmax(-1) == test["labels"]).double().mean().item())
print(best.test_metrics["accuracy"], best.score, trials["score"].max(), *table.shape)
"""


class Watcher(NotebookClient):
    """Keeps each version of the sweep's output, of which a notebook holds only the last."""

    def process_message(self, message, cell, index):
        if "run_sweep" in cell.source and message["msg_type"].endswith("display_data"):
            self.shown.append((message["msg_type"], message["content"]["data"]["text/html"]))
        return super().process_message(message, cell, index)


def test_the_notebook_runs_from_sweep_to_plot(project, tmp_path_factory):
    add_empty_store(project.folder, tmp_path_factory)
    notebook = nbformat.read(REPOSITORY / "docs" / "notebook.ipynb", as_version=4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECK))
    client = Watcher(notebook, resources={"metadata": {"path": project.folder}})
    client.shown = []
    homes = {"IPYTHONDIR": str(project.root / "ipython"), "MPLBACKEND": ""}
    client.execute(env=LEAN_RAY | project.environment | homes)

    def outputs(text):
        return next(cell.outputs for cell in notebook.cells if "outputs" in cell and text in cell.source)

    (first, _), *updates = client.shown
    assert first == "display_data" and {kind for kind, _ in updates} == {"update_display_data"}
    assert any("<progress" in html and "of 4 trials finished" in html for _, html in updates)
    assert "Sweep rings completed: 4 completed." in updates[-1][1]
    assert "starts with" not in str(outputs("run_sweep"))  # The table takes the place of such lines.
    assert outputs("to_pandas")[0].data["text/html"].count("<tr") == 5
    assert "image/png" in outputs(".plot(")[0].data
    printed = "".join(each.text for each in outputs("default_collate"))
    reloaded, tested, score, highest, *shape = map(float, printed.split())
    assert reloaded == pytest.approx(tested) and score == highest > 0.85 and shape == [4, 4]
    assert project.processes() == []
