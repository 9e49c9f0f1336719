"""Renders the manual's `math` fences as MathML, which browsers show without a script."""

import re

from latex2mathml.converter import convert


def on_page_markdown(markdown, **_):
    def render(fence):
        mathml = convert(fence[1], display="block")
        return f'<div class="equation">{mathml}</div>'

    return re.sub(r"```math\n(.*?)\n```", render, markdown, flags=re.DOTALL)
