"""The self-contained HTML report."""

import base64
import io
import warnings
from importlib import resources
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from consensus.data.writers import atomic_write
from consensus.evaluation import tables
from consensus.evaluation.evaluation import Evaluation
from consensus.report.figures import all_figures, use_plot_style


def write_report(evaluation: Evaluation, path: str | Path) -> None:
    """Write an evaluation as one HTML file, with embedded figures and no scripts.

    Args:
        evaluation: The result of `evaluate`.
        path: The output file. Missing parent directories are created.

    Raises:
        OSError: The file cannot be written.
    """
    source = resources.files("consensus.report").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    images = {name: _to_data_url(figure) for name, figure in all_figures(evaluation).items()}
    plotted_methods = [name for name in tables.rank_methods(evaluation) if f"reliability/{name}" in images]
    page = template.render(evaluation=evaluation, tables=tables, images=images, drawn=plotted_methods)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(Path(path)) as temporary_path:
        temporary_path.write_text(page.lstrip(), encoding="utf-8")


def _to_data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    with use_plot_style(), warnings.catch_warnings():
        # A label whose glyphs the font lacks is still readable in the adjacent table.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
