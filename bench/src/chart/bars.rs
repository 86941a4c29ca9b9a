//! Sections of horizontal bars, written as SVG.
//!
//! The chart brings its own background, light or dark as the reader prefers, so it is legible on
//! any page.

use std::fmt::{self, Write};

const WIDTH: f64 = 760.0;
const MARGIN: f64 = 20.0;
/// A bar's label is to the left of this, and its figure follows the bar.
const BARS_LEFT: f64 = 170.0;
const FULL_BAR: f64 = 400.0;
const BAR_PITCH: f64 = 17.0;
const BAR_HEIGHT: f64 = 12.0;
const GAP: f64 = 8.0;

const STYLE: &str = "
svg { --paper: #ffffff; --edge: #d1d9e0; --ink: #1f2328; --faint: #59636e;
  --own: #0969da; --other: #9ba5b0; --missed: #bc4c00; }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --edge: #3d444d; --ink: #f0f6fc; --faint: #9198a1;
    --own: #4493f8; --other: #656c76; --missed: #f0883e; }
}
text { font: 12px system-ui, sans-serif; fill: var(--ink); }
.title { font-size: 16px; font-weight: 600; }
.name { font-weight: 600; }
.faint { fill: var(--faint); }
.paper { fill: var(--paper); stroke: var(--edge); }
.own { fill: var(--own); }
.other { fill: var(--other); }
.missed { fill: var(--missed); }
.limit { stroke: var(--faint); stroke-dasharray: 3 2; }
.figure { paint-order: stroke; stroke: var(--paper); stroke-width: 4px; }
";

pub(super) struct Chart {
    pub(super) title: &'static str,
    pub(super) note: &'static str,
    pub(super) sections: Vec<Section>,
}

pub(super) struct Section {
    pub(super) name: &'static str,
    pub(super) description: &'static str,
    /// The value of a bar of full length. Longer ones are cut off there.
    pub(super) scale: f64,
    pub(super) bars: Vec<Bar>,
}

pub(super) struct Bar {
    pub(super) label: String,
    pub(super) value: f64,
    pub(super) figure: String,
    pub(super) tone: Tone,
    /// Marked with a dashed line.
    pub(super) limit: Option<f64>,
}

#[derive(Clone, Copy)]
pub(super) enum Tone {
    Own,
    Other,
    Missed,
}

impl fmt::Display for Chart {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (title, note) = (escaped(self.title), escaped(self.note));
        let (mut body, mut y) = (String::new(), MARGIN + 12.0);
        writeln!(body, r#"<text class="title" x="{MARGIN}" y="{y}">{title}</text>"#)?;
        y += 20.0;
        writeln!(body, r#"<text class="faint" x="{MARGIN}" y="{y}">{note}</text>"#)?;
        y += GAP;
        for section in &self.sections {
            y = section.write(&mut body, y)?;
        }

        let height = y + MARGIN - GAP / 2.0;
        let size = format!(r#"width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}""#);
        writeln!(out, r#"<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">"#)?;
        writeln!(out, "<title>{title}</title>\n<style>{STYLE}</style>")?;
        let inner = format!(r#"width="{}" height="{}""#, WIDTH - 1.0, height - 1.0);
        writeln!(out, r#"<rect class="paper" x="0.5" y="0.5" {inner} rx="6"/>"#)?;
        writeln!(out, "{body}</svg>")
    }
}

impl Section {
    /// Returns where it ends.
    fn write(&self, out: &mut String, top: f64) -> Result<f64, fmt::Error> {
        let (name, description) = (escaped(self.name), escaped(self.description));
        let mut y = top + 20.0;
        write!(out, r#"<text x="{MARGIN}" y="{y}"><tspan class="name">{name}</tspan>"#)?;
        writeln!(out, r#"<tspan class="faint" dx="{GAP}">{description}</tspan></text>"#)?;
        y += GAP;
        for bar in &self.bars {
            bar.write(out, y, self.scale)?;
            y += BAR_PITCH;
        }
        Ok(y)
    }
}

impl Bar {
    fn write(&self, out: &mut String, y: f64, scale: f64) -> fmt::Result {
        let length_of = |value: f64| (value / scale * FULL_BAR).round().clamp(1.0, FULL_BAR);
        let (length, baseline) = (length_of(self.value), y + BAR_HEIGHT - 2.0);
        let (label, x) = (escaped(&self.label), BARS_LEFT - GAP);
        writeln!(out, r#"<text x="{x}" y="{baseline}" text-anchor="end">{label}</text>"#)?;

        let tone = match self.tone {
            Tone::Own => "own",
            Tone::Other => "other",
            Tone::Missed => "missed",
        };
        let size = format!(r#"width="{length}" height="{BAR_HEIGHT}""#);
        writeln!(out, r#"<rect class="{tone}" x="{BARS_LEFT}" y="{y}" {size}/>"#)?;
        if let Some(limit) = self.limit {
            let (x, top) = (BARS_LEFT + length_of(limit), y - (BAR_PITCH - BAR_HEIGHT) / 2.0);
            writeln!(out, r#"<path class="limit" d="M{x} {top}v{BAR_PITCH}"/>"#)?;
        }

        let (figure, x) = (escaped(&self.figure), BARS_LEFT + length + GAP);
        let cut = if self.value > scale { ", cut off" } else { "" };
        writeln!(out, r#"<text class="figure" x="{x}" y="{baseline}">{figure}{cut}</text>"#)
    }
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bars_are_to_scale_and_text_stays_text() {
        let text = "<b>&";
        let bar = |value| Bar {
            label: text.into(),
            value,
            figure: text.into(),
            tone: Tone::Own,
            limit: None,
        };
        let bars = vec![bar(1.0), bar(9.0)];
        let sections = vec![Section { name: text, description: text, scale: 4.0, bars }];

        let svg = Chart { title: text, note: text, sections }.to_string();

        assert!(svg.contains(r#"width="100""#) && svg.contains(r#"width="400""#), "{svg}");
        assert!(svg.contains("&lt;b&gt;&amp;, cut off") && !svg.contains("<b>"), "{svg}");
    }
}
