"""The page's Jinja template. It is a module because a Flower bundle carries only code."""

_STYLE = """
* { box-sizing: border-box }
[hidden] { display: none !important }
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 1500px; margin: 0 auto; padding: 16px 20px 60px; overflow-wrap: anywhere }
h1 { font-size: 22px; margin: 0 }
h2 { font-size: 18px; margin: 20px 0 10px; padding-top: 12px; border-top: 1px solid #dde2e8 }
h3 { font-size: 15px; margin: 0 0 6px }
p { margin: 6px 0 }
small, .note, figcaption { color: #525e6e; font-size: 13px }
code { background: #f1f3f6; padding: 1px 4px; white-space: nowrap }
.warning { background: #fff6e0; border-left: 4px solid #e69f00; padding: 6px 12px }
.case { display: grid; grid-template-columns: minmax(200px, 1fr) 4fr; gap: 0 24px }
.list { position: sticky; top: 8px; align-self: start; max-height: 96vh; overflow-y: auto }
.list h3 ~ h3 { margin-top: 14px }
.list button { display: flex; gap: 8px; width: 100%; margin-bottom: 4px; padding: 6px 8px;
  font: inherit; color: inherit; text-align: left; cursor: pointer;
  background: #f6f8fa; border: 2px solid transparent; border-radius: 6px }
.list button b { min-width: 1.3em; white-space: nowrap; text-align: right }
.list button small { display: block }
.list button:hover { background: #e9eef3 }
.list button[aria-pressed=true] { background: #e2f3fc; border-color: #0072b2 }
.detail { min-width: 0 }
.chosen { font-size: 18px; font-weight: 600; margin: 0 0 8px }
.pair, .row { display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); gap: 18px 20px }
.row p { margin-top: -4px }
.row { grid-template-columns: repeat(4, minmax(0, 1fr)); gap: 4px 20px }
.wide { grid-column: 1 / -1 }
.half { grid-column: span 2 }
figure { margin: 0 }
img { display: block; width: 100% }
.frame { position: relative; width: min(100%, 68vh * var(--width) / var(--height)) }
.frame .over, .frame svg { position: absolute; inset: 0; width: 100%; height: 100% }
.frame .over { pointer-events: none }
.viewport { overflow: auto; max-height: 80vh }
.case:has(.actual:checked) .viewport .frame { width: calc(var(--width) * 1px) }
.case:not(:has([value=map]:checked)) .map,
.case:not(:has([value=attention]:checked)) .attention,
.case:not(:has(.verdict:not([hidden]))) .what-if,
.case:has([value=none]:checked) :is(.viewport svg, .scale),
.case:not(:has([value=change]:checked)) .change,
.case:has([value=change]:checked) .changed { display: none }
.case:not(:has([value=none]:checked)) .original { filter: grayscale(1) }
rect { fill: transparent; stroke: #fff; stroke-width: 1; vector-effect: non-scaling-stroke }
svg { filter: drop-shadow(0 0 1px #000) }
rect[data-choose] { cursor: pointer }
rect.unsaid { stroke-dasharray: 5 4 }
rect[data-choose]:hover { stroke-width: 2.5 }
.frame rect[aria-pressed=true], .frame rect.own { stroke: #00d5ff; stroke-width: 2.5 }
.controls { display: flex; flex-wrap: wrap; gap: 2px 14px; margin: 6px 0; font-size: 14px }
label { cursor: pointer; white-space: nowrap }
.scale i { display: inline-block; width: 90px; height: 10px; background: linear-gradient(90deg,
  {%- for r, g, b, a in colours %}rgb({{ r }} {{ g }} {{ b }} / {{ a / 255 }})
  {{- "," if not loop.last }}{% endfor %}), #777 }
.absent { padding: 24px; background: #f6f8fa; border-radius: 6px }
blockquote { margin: 6px 0; padding: 2px 10px; border-left: 3px solid #9aa5b3 }
@media (max-width: 900px) {
  .case, .pair { grid-template-columns: minmax(0, 1fr) }
  .row { grid-template-columns: repeat(2, minmax(0, 1fr)) }
  .list { position: static; max-height: 40vh; margin-bottom: 12px }
}
"""

SCRIPT = """
for (const sheet of document.querySelectorAll(".case")) {
  const choices = sheet.querySelectorAll("[data-choose]");
  const viewports = sheet.querySelectorAll(".viewport");
  // At the original size, the two images scroll together, and start at the chosen box.
  const centre = () => {
    const [view] = viewports, box = view.querySelector("rect[aria-pressed=true]")?.getBBox();
    const left = box ? (box.x + box.width / 2) * view.scrollWidth - view.clientWidth / 2 : null;
    const top = box ? (box.y + box.height / 2) * view.scrollHeight - view.clientHeight / 2 : null;
    for (const each of viewports) each.scrollTo(left ?? view.scrollLeft, top ?? view.scrollTop);
  };
  for (const view of viewports)
    view.addEventListener("scroll", () => {
      if (view.offsetParent)
        for (const other of viewports)
          if (other !== view) other.scrollTo(view.scrollLeft, view.scrollTop);
    });
  sheet.querySelector(".actual")?.addEventListener("change", centre);
  const choose = (number) => {
    for (const part of sheet.querySelectorAll("[data-claim]"))
      part.hidden = part.dataset.claim !== number;
    for (const choice of choices)
      choice.setAttribute("aria-pressed", choice.dataset.choose === number);
    centre();
  };
  for (const choice of choices)
    choice.addEventListener("click", () => choose(choice.dataset.choose));
}
"""

_PARTS = """
{% macro of(claim, image) -%}
data-claim="{{ claim.number }}"{{ " hidden" if claim is not sameas image.first }}
{%- endmacro %}

{% macro place(box) -%}
x="{{ box[0] }}" y="{{ box[1] }}" width="{{ box[2] - box[0] }}" height="{{ box[3] - box[1] }}"
{%- endmacro %}

{% macro outline(claim) %}
{% if claim.box %}
<svg viewBox="0 0 1 1" preserveAspectRatio="none"><rect class="own" {{ place(claim.box) }}/></svg>
{% endif %}
{% endmacro %}

{% macro amplified(found) %}
{% if found.gain > 1 %} (shown {{ found.gain }} times stronger){% endif %}
{% endmacro %}

{% macro aim(claim) -%}
{{ "removes" if claim.goal == "remove" else "adds" }}
{{ "this box" if claim.box else claim.topic or "this sentence" }}
{%- endmacro %}

{% macro choices(image, said) %}
{% for claim in image.claims if claim.said == said %}
{% if loop.first and not said %}<h3>Not in its answer</h3>{% endif %}
<button data-choose="{{ claim.number }}" aria-pressed="{{ (claim is sameas image.first) | lower }}">
<b>{{ claim.number }}</b><span>{{ claim.text }}
{% if claim.searched %}<small>with a what-if</small>{% endif %}</span></button>
{% else %}
{% if said %}
<p>It gave no {{ image.noun }} for this image. That does not show that the image is normal.</p>
{% endif %}
{% endfor %}
{% endmacro %}

{% macro evidence(image, key) %}
<div>
<h3>What in the image speaks for it</h3>
<div class="viewport"><div class="frame">
<img class="original" src="{{ image.src }}" alt="{{ image.name }}">
{% for claim in image.claims %}
{% for kind in ("map", "attention") if kind in claim %}
<img class="over {{ kind }}" {{ of(claim, image) }} src="{{ claim[kind] }}" alt="">
{% endfor %}
{% endfor %}
<svg viewBox="0 0 1 1" preserveAspectRatio="none">
{% for claim in image.claims | selectattr("box") | sort(attribute="extent", reverse=true) %}
<rect class="{{ "unsaid" if not claim.said }}" {{ place(claim.box) }}
 data-choose="{{ claim.number }}" aria-pressed="{{ (claim is sameas image.first) | lower }}">
<title>{{ claim.number }}: {{ claim.text }}</title></rect>
{% endfor %}
</svg>
</div></div>
<div class="controls">
<label><input type="radio" name="over-{{ key }}" value="map" checked> Evidence</label>
{% if "attention" in image.first %}
<label><input type="radio" name="over-{{ key }}" value="attention"> Attention</label>
{% endif %}
<label><input type="radio" name="over-{{ key }}" value="none"> Image alone</label>
<label><input type="checkbox" class="actual"> Original size
({{ image.width }} &times; {{ image.height }})</label>
</div>
<p class="note scale">weak <i></i> strong</p>
<p class="note map">Colour marks what counted most for this {{ image.noun }}. Each map has its own
scale: its brightest spot is not a measure of certainty.
{% for claim in image.claims %}
{% if claim.blank %}
<b {{ of(claim, image) }}>Nothing in the image speaks for this one.</b>
{% elif claim.said and (claim.goal == "induce" or not claim.topic) %}
<b {{ of(claim, image) }}>No finding was recognised in this sentence, so do not take the colour
for a lesion.</b>
{% endif %}
{% endfor %}</p>
<p class="note attention">Colour marks where the model looked while it wrote this sentence. It is
coarse, and the model also looks at places that do not affect its words.</p>
</div>
{% endmacro %}

{% macro what_if(image, claim) %}
<div {{ of(claim, image) }}>
<h3>What if: the least change that {{ aim(claim) }}</h3>
{% if claim.counterfactual %}
{% set found = claim.counterfactual %}
<div class="viewport"><div class="frame">
<img class="changed" src="{{ found.image }}" alt="The image, altered by the computer">
<img class="change" src="{{ found.change }}" alt="The change alone">
{{ outline(claim) }}
</div></div>
{% elif claim.searched %}
<p class="absent"><b>No such change was found.</b> The search went up to a typical change of
{{ "%.0f" % (255 * limit) }} of 255 levels of brightness.
That does not prove that there is none.</p>
{% else %}
<p class="absent">This search is slow, and was not run for this {{ image.noun }}. To run it, add
<code>--only {{ claim.number }}</code> to <code>fedsilo explain</code>.</p>
{% endif %}
</div>
{% endmacro %}

{% macro verdict(image, claim) %}
{% set found = claim.counterfactual %}
<div class="verdict" {{ of(claim, image) }}>
<p>Run again on the altered image, the model says:</p>
<blockquote>{{ found.outcome }}</blockquote>
<p class="note"><span class="changed">The computer altered this image.
{% if found.largest < 10 %}<b>The change is too faint to see, so this answer is fragile.</b>
{% endif %}</span>
<span class="change">Plain grey is unchanged, light was brightened, and dark was darkened
{{- amplified(found) }}.</span>
No pixel moved by more than {{ found.largest }} of 255 levels of brightness.</p>
</div>
{% endmacro %}

{% macro more(image, claim) %}
{% if claim.favouring %}
<div class="wide row" {{ of(claim, image) }}>
<h3 class="wide">What the model takes as signs for and against it</h3>
<p class="wide note">Two changes of the same, fixed size.
{% if not robust %}Expect ripples, not anatomy: this model had no robust training.{% endif %}</p>
{% for words, found in (("for", claim.favouring), ("against", claim.opposing)) %}
<figure><div class="frame"><img src="{{ found.image }}" alt="">{{ outline(claim) }}</div>
<figcaption><b>Altered to speak {{ words }} it</b></figcaption></figure>
<figure><div class="frame"><img src="{{ found.change }}" alt="">{{ outline(claim) }}</div>
<figcaption>That change alone{{ amplified(found) }}</figcaption></figure>
{% endfor %}
{% for found in (claim.favouring, claim.opposing) %}
<div class="half note">The model then says:
<blockquote>{{ found.outcome }}</blockquote></div>
{% endfor %}
</div>
{% endif %}
{% if claim.normals %}
<div class="wide row" {{ of(claim, image) }}>
<h3 class="wide">The normal images that it compared with</h3>
<p class="wide note">These are other patients' images. Of the {{ claim.given }} that your site gave,
{{ "the model used only the first %d, and" % claim.bank if claim.bank < claim.given }}
these weighed most here.</p>
{% for share, src in claim.normals %}
<figure><img src="{{ src }}" alt="">
<figcaption>{{ "%.0f" % (100 * share) }}% of the weight</figcaption></figure>
{% endfor %}
</div>
{% endif %}
{% endmacro %}
"""

_BODY = """
<h1>Why the model said it</h1>
<p class="warning"><b>Research software. It is not a medical device, and not for diagnosis or
treatment.</b> This page shows what the model reacted to, which does not make the model right.</p>
{% if images | selectattr("shows_normals") | first %}
<p class="warning"><b>This file also holds images of other patients:</b> your site's normal images.
For a page that goes to a patient or into a record, run again without <code>--normals</code>.</p>
{% endif %}
{% for image in images %}
{% set key = loop.index %}
<h2>{{ image.name }}</h2>
<section class="case" style="--width: {{ image.width }}; --height: {{ image.height }}">
<div class="list">
<h3>The model's answer</h3>
{% if image.claims %}<p class="note">Choose a {{ image.noun }}
{{- ", here or in the image," if image.first.box }} to see why.</p>{% endif %}
{{ choices(image, true) }}
{{ choices(image, false) }}
</div>
<div class="detail">
{% for claim in image.claims %}
<p class="chosen" {{ of(claim, image) }}>{{ claim.number }}. {{ claim.text }}
{{- " (not in its answer)" if not claim.said }}</p>
{% endfor %}
<div class="pair">
{% if image.claims %}
{{ evidence(image, key) }}
<div>
{% for claim in image.claims %}{{ what_if(image, claim) }}{% endfor %}
{% for claim in image.claims if claim.counterfactual %}
{% if loop.first %}
<div class="controls what-if">
<label><input type="radio" name="as-{{ key }}" value="changed" checked> Altered image</label>
<label><input type="radio" name="as-{{ key }}" value="change"> The change alone</label>
</div>
{% endif %}
{{ verdict(image, claim) }}
{% endfor %}
</div>
{% for claim in image.claims %}{{ more(image, claim) }}{% endfor %}
{% else %}
<div class="frame"><img src="{{ image.src }}" alt="{{ image.name }}"></div>
{% endif %}
</div>
</div>
</section>
{% endfor %}
<h2>How to read this page</h2>
<p><b>Evidence</b> (a form of Grad-CAM) should lie on the finding or object. If it lies elsewhere,
such as on a label, a tube or the image's edge, distrust the answer.</p>
<p><b>A what-if</b> (a counterfactual) is the image with the smallest change found that overturns
the answer. If the change removes or paints something that you recognise, the model relies on that.
If it is too faint to see, the answer is fragile. Large altered images are previews here; the PNG
files beside this page are exact.</p>
{% if images[0].noun == "box" %}
<p>A box's <b>score</b> runs from 0 to 1, and is not a probability. Dashed boxes scored too low to
be marked.</p>
{% endif %}
<p class="note">This file holds the images, with any text that is burnt into them, and their file
names. Treat it as you treat them. It was made on your own machine, and it loads nothing
from elsewhere.</p>
"""

PAGE = f"""<!DOCTYPE html>
{_PARTS}
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:;
 style-src 'unsafe-inline'; script-src 'sha256-{{{{ script_hash | safe }}}}'">
<title>Why the model said it</title>
<style>{_STYLE}</style>
</head>
<body>{_BODY}<script>{{{{ script | safe }}}}</script></body>
</html>
"""
