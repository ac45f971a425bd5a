"""What `explain` returns: the plan, the graphs and the eager regions of one call."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from typing import Any

from . import summary
from .dot import to_dot
from .files import write_text
from .findings import Findings
from .lines import lines_of
from .page.document import in_frame, render


class Report(Findings):
    def __str__(self) -> str:
        return self.format()

    __repr__ = __str__

    def format(self, full: bool = False) -> str:
        """The report as text; with `full`, every block, and the code of all graphs."""
        return "\n\n".join(
            [*summary.sections(self, folds=not full), *summary.graph_listings(self, full)]
        )

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str)

    def to_dict(self) -> dict[str, Any]:
        graphs = [
            {"kind": type(g).__name__.lower(), "lines": [line.text for line in lines_of(g.graph)]}
            for g in self.graphs
        ]
        return {
            "world_size": self.world_size,
            "replicas": self.replicas,
            "units": [asdict(unit) for unit in self.units],
            "peak_bytes": self.peak_bytes,
            "memory": asdict(self.memory),
            "memory_budget": self.memory_budget,
            "is_fully_captured": self.is_fully_captured,
            "is_complete": self.is_complete,
            "bytes_moved": self.timeline.bytes_moved,
            "estimates": {
                "step_seconds": self.timeline.seconds,
                "exposed_seconds": self.timeline.exposed,
                "rates": self.rates,
            },
            "model_flops": self.model_flops,
            "at_peak": [held._asdict() for held in self.at_peak],
            "savings": list(self.savings),
            "experts": dict(self.experts),
            "graphs": graphs,
            "eager_regions": [asdict(region) for region in self.eager_regions],
        }

    def to_dot(self, full: bool = False) -> str:
        """The graphs for Graphviz; with `full`, a box for each operator instead of each region."""
        return to_dot({title: g.graph for title, g in self.titled_graphs.items()}, full)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page that needs no network."""
        write_text(path, render(self))

    def _repr_html_(self) -> str:
        return in_frame(render(self))
