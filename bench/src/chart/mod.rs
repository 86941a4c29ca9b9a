//! The manual's charts, drawn from a report.

mod bars;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use self::bars::{Bar, Chart, Section, Tone};
use crate::goal::Bound;
use crate::metric::{Metric, rounded};
use crate::report::{Outcome, Report};
use crate::scenario::GROWTH;

/// Growth beyond this ratio is cut off, or it would flatten all other bars.
const GROWTH_SCALE: f64 = 3.0;

/// A chart for which the report has no results is left as it is.
pub(crate) fn draw_all(report: &Report, directory: &Path) -> Result<()> {
    let charts = [
        ("fanout.svg", fanout(report)),
        ("changes.svg", changes(report)),
        ("growth.svg", growth(report)),
        ("threads.svg", threads(report)),
    ];
    for (name, chart) in charts.iter().filter(|(_, chart)| !chart.sections.is_empty()) {
        let path = directory.join(name);
        let svg = chart.to_svg()?;
        fs::create_dir_all(directory)
            .and_then(|()| fs::write(&path, svg))
            .with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("drew {}", path.display());
    }
    Ok(())
}

fn fanout(report: &Report) -> Chart {
    let outcomes = ["burst", "crowd", "paced", "rooms"].map(|name| report.outcome(name));
    Chart {
        title: "CPU microseconds for each delivery",
        note: "Shorter is better. Each scenario has a scale of its own.",
        sections: outcomes.into_iter().flatten().map(headlines).collect(),
    }
}

fn changes(report: &Report) -> Chart {
    let names = ["changes-owner", "changes-owner-filter", "changes-members"];
    let mut sections = Vec::new();
    for outcome in names.into_iter().filter_map(|name| report.outcome(name)) {
        let mut section = headlines(outcome);
        let to_baseline = outcome.comparisons.iter().find(|it| it.target.is_some());
        if outcome.name != names[0] {
            // Look-ups apply no filter, so they are no fair peer where there is one.
            section.bars.retain(|bar| to_baseline.is_none_or(|it| it.over != Some(&bar.label)));
        } else if let (Some(ratio), Some(own)) = (to_baseline, section.bars.first_mut()) {
            own.figure += &format!(" ({} × look-ups)", rounded(ratio.value));
        }
        sections.push(section);
    }
    let scale = sections.iter().map(|section| section.scale).fold(0.0, f64::max);
    Chart {
        title: "Postgres Changes a second",
        note: "Look-ups select each row as each subscriber. pg_recvlogical only reads the rows.",
        sections: sections.into_iter().map(|section| Section { scale, ..section }).collect(),
    }
}

fn growth(report: &Report) -> Chart {
    let section = |outcome: &Outcome| {
        let ratios = outcome.comparisons.iter().filter(|it| it.over.is_some());
        let costs = ratios.filter_map(|ratio| {
            let (tone, limit) = match ratio.target.as_ref().map(|target| (target.bound, target.met))
            {
                Some((Bound::AtLeast(_), _)) => return None,
                Some((Bound::AtMost(limit), true)) => (Tone::Own, Some(limit)),
                Some((Bound::AtMost(limit), false)) => (Tone::Missed, Some(limit)),
                None => (Tone::Other, None),
            };
            let (label, value) = (without_unit(ratio.metric), ratio.value);
            Some(Bar { label, value, figure: format!("{value:.2}"), tone, limit })
        });
        let Outcome { name, description, .. } = outcome;
        Section { name, description, scale: GROWTH_SCALE, bars: costs.collect() }
    };
    let outcomes = GROWTH.scenarios.iter().filter_map(|scenario| report.outcome(scenario.name));
    Chart {
        title: "Cost of a unit of work at ten times the size, over its usual cost",
        note: "At 1, the cost grows in step with the job. The dashed line marks 1.5. Grey bars are for context.",
        sections: outcomes.map(section).collect(),
    }
}

/// What a metric measures, since a ratio has no unit.
fn without_unit(metric: Metric) -> String {
    match metric {
        Metric::KilobytesPerChannel => "memory/channel".to_owned(),
        Metric::NodeMegabytes => "memory/node".to_owned(),
        Metric::NodePeakMegabytes => "peak memory".to_owned(),
        cpu => cpu.label().replace(" µs", ""),
    }
}

fn threads(report: &Report) -> Chart {
    let section = |outcome| {
        let mut section = headlines(outcome);
        // The first is the whole server, which sets the scale.
        section.bars =
            section.bars.into_iter().skip(1).map(|bar| Bar { tone: Tone::Own, ..bar }).collect();
        section
    };
    Chart {
        title: "CPU seconds of each thread during one tenant's fan-out",
        note: "The runtime has a thread for each core. A full bar would be all the server's CPU.",
        sections: report.outcome("threads").into_iter().map(section).collect(),
    }
}

/// Each contender's headline figure, with the subject's first.
fn headlines(outcome: &Outcome) -> Section {
    let bars = outcome.contenders.iter().filter_map(|standing| {
        let value = *standing.medians.get(&outcome.headline)?;
        let tone = if standing.name == outcome.subject { Tone::Own } else { Tone::Other };
        Some(Bar { label: standing.name.clone(), value, figure: figure(value), tone, limit: None })
    });
    let bars: Vec<_> = bars.collect();
    let scale = bars.iter().map(|bar| bar.value).fold(0.0, f64::max);
    Section { name: outcome.name, description: outcome.description, scale, bars }
}

/// As the manual writes it: three significant digits, and commas between thousands.
fn figure(value: f64) -> String {
    if value < 1000.0 {
        return rounded(value);
    }
    let step = 10_f64.powf(value.log10().floor() - 2.0);
    let mut digits = format!("{:.0}", (value / step).round() * step);
    for at in (1..digits.len().saturating_sub(2)).rev().step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_have_three_digits_and_commas() {
        let figures = [0.20449, 45.44, 1004.0, 27_249.0, 999_900.0].map(figure);
        assert_eq!(figures, ["0.204", "45.4", "1,000", "27,200", "1,000,000"]);
    }
}
