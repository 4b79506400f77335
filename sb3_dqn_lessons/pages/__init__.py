"""What people read: the study report, plots, terminal tables and the CartPole demo."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def render_template(template: str, **values: Any) -> str:
    """Return the page, with every value escaped."""
    return _TEMPLATES.get_template(template).render(values)
