//! Sections of horizontal bars, drawn as SVG.
//!
//! The chart brings its own background, so it is legible on any page.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const WIDTH: i32 = 760;
const MARGIN: i32 = 20;
/// A bar's label is to the left of this, and its figure follows the bar.
const BARS_LEFT: i32 = 170;
const FULL_BAR: f64 = 400.0;
const BAR_PITCH: i32 = 17;
const BAR_HEIGHT: i32 = 12;
const GAP: i32 = 8;
const TITLE_HEIGHT: i32 = 60;
const HEADING_HEIGHT: i32 = 28;

const INK: RGBColor = RGBColor(0x1f, 0x23, 0x28);
const FAINT: RGBColor = RGBColor(0x59, 0x63, 0x6e);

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

impl Chart {
    pub(super) fn to_svg(&self) -> Result<String> {
        let height = TITLE_HEIGHT + self.sections.iter().map(Section::height).sum::<i32>() + MARGIN;
        let mut svg = String::new();
        let size = (WIDTH.try_into()?, height.try_into()?);
        self.draw(&SVGBackend::with_string(&mut svg, size).into_drawing_area())?;
        Ok(svg)
    }

    fn draw(&self, page: &Area) -> Result<()> {
        page.fill(&WHITE)?;
        page.draw_text(self.title, &font(20, FontStyle::Bold, &INK), (MARGIN, MARGIN + GAP))?;
        page.draw_text(self.note, &plain(&FAINT), (MARGIN, TITLE_HEIGHT - BAR_HEIGHT))?;
        let mut top = TITLE_HEIGHT;
        for section in &self.sections {
            section.draw(&page.margin(top, 0, 0, 0))?;
            top += section.height();
        }
        Ok(page.present()?)
    }
}

impl Section {
    fn height(&self) -> i32 {
        HEADING_HEIGHT + BAR_PITCH * self.bars.len() as i32
    }

    fn draw(&self, area: &Area) -> Result<()> {
        let middle = HEADING_HEIGHT / 2;
        area.draw_text(self.name, &font(15, FontStyle::Bold, &INK), (MARGIN, middle))?;
        area.draw_text(self.description, &plain(&FAINT), (BARS_LEFT, middle))?;
        for (row, bar) in (0..).zip(&self.bars) {
            bar.draw(&area.margin(HEADING_HEIGHT + row * BAR_PITCH, 0, 0, 0), self.scale)?;
        }
        Ok(())
    }
}

impl Bar {
    fn draw(&self, area: &Area, scale: f64) -> Result<()> {
        let x_of =
            |value: f64| BARS_LEFT + (value / scale * FULL_BAR).round().clamp(1.0, FULL_BAR) as i32;
        let middle = BAR_HEIGHT / 2;
        let right_aligned = plain(&INK).pos(Pos::new(HPos::Right, VPos::Center));
        area.draw_text(&self.label, &right_aligned, (BARS_LEFT - GAP, middle))?;

        let colour = match self.tone {
            Tone::Own => RGBColor(0x09, 0x69, 0xda),
            Tone::Other => RGBColor(0x9b, 0xa5, 0xb0),
            Tone::Missed => RGBColor(0xbc, 0x4c, 0x00),
        };
        let mut end = x_of(self.value);
        area.draw(&Rectangle::new([(BARS_LEFT, 0), (end, BAR_HEIGHT)], colour.filled()))?;
        if let Some(limit) = self.limit.map(x_of) {
            area.draw(&DashedPathElement::new([(limit, 0), (limit, BAR_PITCH)], 3, 2, FAINT))?;
            end = end.max(limit);
        }

        let cut = if self.value > scale { ", cut off" } else { "" };
        Ok(area.draw_text(&format!("{}{cut}", self.figure), &plain(&INK), (end + GAP, middle))?)
    }
}

fn plain(colour: &RGBColor) -> TextStyle<'static> {
    font(15, FontStyle::Normal, colour)
}

/// Text in it starts at its position, and is centred on it vertically.
fn font(size: u32, style: FontStyle, colour: &RGBColor) -> TextStyle<'static> {
    let font = FontDesc::new(FontFamily::SansSerif, size.into(), style);
    font.color(colour).pos(Pos::new(HPos::Left, VPos::Center))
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

        let svg = Chart { title: text, note: text, sections }.to_svg().unwrap();

        assert!(svg.contains(r#"width="100""#) && svg.contains(r#"width="400""#), "{svg}");
        assert!(svg.contains("&lt;b&gt;&amp;, cut off") && !svg.contains("<b>"), "{svg}");
    }
}
