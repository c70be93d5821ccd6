"""The report as one HTML file that requests nothing."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from torchtidy import __version__
from torchtidy.model.summary import Summary
from torchtidy.report import catalog, fix_text, html_text, memory, profile_tables, wording
from torchtidy.units import size

# These keep the file small whatever the run. The JSON report has everything.
_MOST_FINDINGS = 60
_MOST_MINOR = 40
_MOST_RANKS = 512
_MOST_PROFILE_ROWS = 60  # in each table
_MOST_SPANS = 5000  # in the whole timeline


def render(summary: Summary) -> str:
    findings, minor = summary.findings[:_MOST_FINDINGS], summary.minor[:_MOST_MINOR]
    lanes = len(findings) + len(summary.step_view.lanes if summary.step_view else ())
    script = _asset("report.js")
    return (
        _environment()
        .get_template("report.html")
        .render(
            summary=summary,
            findings=findings,
            minor=minor,
            ranks=wording.notable_ranks(summary, _MOST_RANKS),
            profile_tables=profile_tables.tables(summary, _MOST_PROFILE_ROWS),
            spans_per_lane=_MOST_SPANS // max(lanes, 1),
            patterns=catalog.linked_patterns(summary, findings + minor),
            passes=catalog.linked_passes(findings + minor),
            style=Markup(_asset("report.css")),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            version=__version__,
        )
    )


def framed(summary: Summary) -> str:
    """For a notebook. The frame keeps the two pages' styles and scripts apart."""
    frame = Markup(
        '<iframe title="torchtidy report" sandbox="allow-scripts" allow="clipboard-write" srcdoc="{}" '
        'style="width:100%;height:720px;border:1px solid #8884;border-radius:8px;resize:vertical"></iframe>'
    )
    return str(frame.format(render(summary)))


def _asset(name: str) -> str:
    return files(__package__).joinpath("templates").joinpath(name).read_text(encoding="utf-8")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    environment.globals.update(
        wording=wording, memory_section=memory, fix_text=fix_text, catalog=catalog, anchor=catalog.anchor
    )
    environment.filters.update(
        diff=html_text.diff,
        duration=wording.duration,
        percent=wording.percent,
        size=size,
        times=wording.times,
        counted=wording.counted,
        css_percent=html_text.css_percent,
        longest=html_text.longest_spans,
        prose=html_text.prose,
        python=html_text.python,
        python_lines=html_text.python_lines,
        manual=html_text.manual,
    )
    return environment
