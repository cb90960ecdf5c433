"""optimum-intel's export: a whole OpenVINO graph, which only that back end can run."""

from pathlib import Path

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.views import Views
from stoker.protocol.errors import StokerError

GRAPH_FILE = "openvino_model.xml"


class OpenVINOCheckpoint(Checkpoint):
    is_exported = True

    @property
    def weight_files(self) -> list[Path]:
        """The graph, and its constants."""
        graph = self.folder / GRAPH_FILE
        return [graph, graph.with_suffix(".bin")]

    def _read_views(self) -> Views:
        raise StokerError(f"{self.name} is an exported OpenVINO graph, which has no named tensors")
