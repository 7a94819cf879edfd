"""The page's Jinja template. It is a module because a Flower bundle carries only code."""

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 1060px; margin: 0 auto; padding: 24px 20px 60px; overflow-wrap: break-word }
h1 { font-size: 24px; margin: 0 }
h2 { font-size: 18px; margin: 36px 0 4px; padding-top: 14px; border-top: 1px solid #dde2e8 }
.note, .facts { color: #525e6e; margin: 8px 0 14px }
code { white-space: nowrap; font-size: 13px; background: #f1f3f6; padding: 1px 4px }
.answer { font-size: 19px; font-weight: 600; margin: 18px 0 }
.warning { background: #fff6e0; border-left: 4px solid #e69f00; margin: 8px 0; padding: 6px 12px }
.blocks { display: flex; flex-wrap: wrap; gap: 22px 36px; align-items: flex-start }
figure { margin: 0; max-width: 100% }
figcaption { font-weight: 600; margin-bottom: 4px }
.table { overflow-x: auto }
.chart, .scatter, .picture { width: 500px }
img { width: 100%; border: 1px solid #dde2e8 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 5px 12px; text-align: right; border-bottom: 1px solid #e6eaef }
th { font-size: 13px; color: #525e6e; border-bottom-color: #9aa5b3; vertical-align: bottom }
td { white-space: nowrap }
.words { text-align: left; white-space: normal }
.strong { font-weight: 700 }
.aside { color: #525e6e; font-style: italic }
.good { color: #00694d; font-weight: 700 }
.bad { color: #b03a00; font-weight: 700 }
svg text { font-size: 12px; fill: #525e6e }
.legend { display: flex; flex-wrap: wrap; gap: 0 16px; font-size: 13px; margin-left: 64px }
.scatter > svg { border: 1px solid #dde2e8 }
.scatter .legend { margin: 0 }
.legend svg { margin-right: 5px }
a { color: #0061a0 }
@media print { figure { break-inside: avoid } }
"""

_BLOCKS = """
{% macro stroke(line) -%}
fill="none" stroke="{{ line.colour }}" stroke-width="2" stroke-dasharray="{{ line.dashes or 0 }}"
{%- endmacro %}

{% macro note(text) %}
<p class="note">
{%- for part in text.split("`") %}
{%- if loop.index is even %}<code>{{ part }}</code>{% else %}{{ part }}{% endif %}
{%- endfor %}</p>
{% endmacro %}

{% macro chart(c) %}
<svg viewBox="0 0 {{ c.width }} {{ c.height }}" role="img" aria-label="{{ c.title }}">
{% for tick in c.y.ticks %}
<path d="M{{ c.x.start }} {{ c.y.at(tick) }}H{{ c.x.end }}" stroke="#e6eaef"/>
<text x="{{ c.x.start - 8 }}" y="{{ c.y.at(tick) + 4 }}" text-anchor="end">
{{- "%g" % tick }}</text>
{% endfor %}
{% for tick in c.x.ticks %}
<text x="{{ c.x.at(tick) }}" y="{{ c.y.start + 18 }}" text-anchor="middle">{{ "%g" % tick }}</text>
{% endfor %}
<text x="{{ (c.x.start + c.x.end) / 2 }}" y="{{ c.height - 6 }}" text-anchor="middle">
{{- c.x.label }}</text>
<text transform="translate(12 {{ (c.y.start + c.y.end) / 2 }}) rotate(-90)" text-anchor="middle">
{{- c.y.label }}</text>
{% for line in c.lines %}
<polyline {{ stroke(line) }}
 points="{% for x, y in line.points %}{{ c.x.at(x) }},{{ c.y.at(y) }} {% endfor %}"/>
{% for x, y in line.markers %}
<circle cx="{{ c.x.at(x) }}" cy="{{ c.y.at(y) }}" r="3" fill="{{ line.colour }}">
<title>{{ line.name }}: {{ "%.3g" % y }} ({{ c.x.label }} {{ "%.4g" % x }})</title></circle>
{% endfor %}
{% endfor %}
</svg>
<div class="legend">
{% for line in c.lines %}
<span><svg width="26" height="8"><path d="M0 4H26" {{ stroke(line) }}/></svg>{{ line.name }}</span>
{% endfor %}
</div>
{% endmacro %}

{% macro dot(group, x, y) -%}
<circle cx="{{ x }}" cy="{{ y }}" r="3.5" stroke="{{ group.colour }}" fill-opacity=".8"
 fill="{{ "none" if group.dashes else group.colour }}"/>
{%- endmacro %}

{% macro scatter(c) %}
<svg viewBox="0 0 {{ c.width }} {{ c.height }}" role="img" aria-label="{{ c.title }}">
{% for group in c.lines %}
<g><title>{{ group.name }}</title>
{% for x, y in group.points %}{{ dot(group, c.x.at(x), c.y.at(y)) }}{% endfor %}
</g>
{% endfor %}
</svg>
<div class="legend">
{% for group in c.lines %}
<span><svg width="10" height="10">{{ dot(group, 5, 5) }}</svg>{{ group.name }}</span>
{% endfor %}
</div>
{% endmacro %}

{% macro table(t) %}
<table>
<tr>
{% for name in t.header %}
<th scope="col"{% if loop.index0 in t.words %} class="words"{% endif %}>{{ name }}</th>
{% endfor %}
</tr>
{% for row in t.rows %}
<tr>
{% for cell in row %}
{% set words = "words" if loop.index0 in t.words else "" %}
{% if cell is string %}
<td class="{{ words }}">{{ cell }}</td>
{% else %}
<td class="{{ words }} {{ cell.style }}"
{%- if cell.shade is not none %}
 style="background: rgb(86 180 233 / {{ "%.2f" % (0.6 * cell.shade) }})"
{%- endif %}>
{%- if cell.link %}<a href="{{ cell.link | urlencode }}">{{ cell.text }}</a>
{%- else %}{{ cell.text }}{% endif %}</td>
{% endif %}
{% endfor %}
</tr>
{% endfor %}
</table>
{% endmacro %}
"""

_BODY = """
<h1>{{ page.title }}</h1>
<p class="facts">{{ page.facts }}</p>
<p class="answer">{{ page.answer }}</p>
{% for warning in page.warnings %}
<p class="warning">{{ warning }}</p>
{% endfor %}
{% for section in page.sections if section.note or section.blocks %}
<section>
<h2>{{ section.title }}</h2>
{{ note(section.note) }}
<div class="blocks">
{% for block in section.blocks %}
<figure class="{{ block.kind }}">
{% if block.title %}<figcaption>{{ block.title }}</figcaption>{% endif %}
{% if block.kind == "chart" %}{{ chart(block) }}
{% elif block.kind == "scatter" %}{{ scatter(block) }}
{% elif block.kind == "table" %}{{ table(block) }}
{% else %}<img src="data:image/jpeg;base64,{{ block.jpeg }}" alt="Prediction: {{ block.title }}">
{% endif %}
</figure>
{% endfor %}
</div>
{% for text in section.footnotes %}{{ note(text) }}{% endfor %}
</section>
{% endfor %}
"""

PAGE = f"""<!DOCTYPE html>
{_BLOCKS}
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{{{ page.title }}}}</title>
<style>{_STYLE}</style>
</head>
<body>{_BODY}</body>
</html>
"""
