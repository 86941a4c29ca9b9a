//! Turns runs into medians, ratios and verdicts, as tables or as JSON.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZero;

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use crate::metric::{Figures, Metric, rounded};
use crate::options::Options;
use crate::scenario::Scenario;
use crate::server::Server;

/// Everything measured. It displays as the conditions alone, since each outcome displays itself.
#[derive(Serialize)]
pub(crate) struct Report {
    runs: u16,
    seconds: f64,
    cores: usize,
    versions: BTreeMap<Server, String>,
    scenarios: Vec<Outcome>,
}

#[derive(Serialize)]
pub(crate) struct Outcome {
    name: &'static str,
    description: &'static str,
    headline: Metric,
    contenders: Vec<Standing>,
    comparisons: Vec<Comparison>,
}

#[derive(Serialize)]
struct Standing {
    name: &'static str,
    medians: Figures,
    runs: Vec<Figures>,
}

/// The subject's median headline figure: over a rival's, or by itself.
#[derive(Serialize)]
struct Comparison {
    subject: &'static str,
    over: Option<&'static str>,
    value: f64,
    target: Option<Target>,
}

#[derive(Serialize)]
struct Target {
    at_most: f64,
    met: bool,
}

impl Report {
    pub(crate) fn new(options: &Options, versions: BTreeMap<Server, String>) -> Self {
        Self {
            runs: options.runs,
            seconds: options.duration.as_secs_f64(),
            cores: std::thread::available_parallelism().map_or(1, NonZero::get),
            versions,
            scenarios: Vec::new(),
        }
    }

    pub(crate) fn add(&mut self, outcome: Outcome) {
        self.scenarios.push(outcome);
    }
}

impl Outcome {
    pub(crate) fn new(
        scenario: &Scenario,
        runs: impl Iterator<Item = (&'static str, Vec<Figures>)>,
    ) -> Self {
        let contenders: Vec<_> =
            runs.map(|(name, runs)| Standing { name, medians: medians(&runs), runs }).collect();
        Self {
            name: scenario.name,
            description: scenario.description,
            headline: scenario.workload.headline(),
            comparisons: compare(scenario, &contenders),
            contenders,
        }
    }

    fn table(&self) -> Table {
        let metrics = self.contenders.iter().take(1).flat_map(|first| first.medians.keys());
        let mut table = Table::new();
        table.load_style(presets::ASCII_MARKDOWN);
        table.set_header(std::iter::once("server").chain(metrics.map(|metric| metric.label())));
        for standing in &self.contenders {
            let cells = standing.medians.iter().map(|(metric, median)| {
                if *metric == self.headline && standing.runs.len() > 1 {
                    let values = sorted(&standing.runs, *metric);
                    let (least, most) = (values[0], values[values.len() - 1]);
                    format!("{} ({} to {})", rounded(*median), rounded(least), rounded(most))
                } else {
                    rounded(*median)
                }
            });
            table.add_row(std::iter::once(standing.name.to_owned()).chain(cells));
        }
        for column in table.column_iter_mut().skip(1) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        table
    }
}

fn compare(scenario: &Scenario, standings: &[Standing]) -> Vec<Comparison> {
    let figure_of = |name| {
        let standing = standings.iter().find(|standing| standing.name == name)?;
        standing.medians.get(&scenario.workload.headline()).copied()
    };
    let subject = scenario.subject.name;
    let Some(own) = figure_of(subject) else { return Vec::new() };
    let comparison = |over, value: f64, at_most: Option<f64>| {
        let target = at_most.map(|at_most| Target { at_most, met: value <= at_most });
        Comparison { subject, over, value, target }
    };

    let absolute = scenario.ceiling.map(|ceiling| comparison(None, own, Some(ceiling)));
    let ratios = scenario.rivals.iter().filter_map(|rival| {
        let name = rival.contender.name;
        Some(comparison(Some(name), own / figure_of(name)?, rival.max_ratio))
    });
    absolute.into_iter().chain(ratios).collect()
}

fn medians(runs: &[Figures]) -> Figures {
    let median = |metric| {
        let values = sorted(runs, metric);
        f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
    };
    runs.iter().take(1).flat_map(Figures::keys).map(|&metric| (metric, median(metric))).collect()
}

fn sorted(runs: &[Figures], metric: Metric) -> Vec<f64> {
    let mut values: Vec<_> = runs.iter().map(|run| run[&metric]).collect();
    values.sort_by(f64::total_cmp);
    values
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { runs, seconds, cores, .. } = self;
        write!(out, "Medians of {runs} × {seconds} s, on {cores} cores shared with the generator")?;
        self.versions.iter().try_for_each(|(server, version)| write!(out, "\n{server}: {version}"))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}\n{}", self.name, self.description, self.table())?;
        for Comparison { subject, over, value, target } in &self.comparisons {
            match over {
                Some(rival) => write!(out, "\n{subject} / {rival}: {}", rounded(*value))?,
                None => write!(out, "\n{subject}: {} {}", rounded(*value), self.headline.label())?,
            }
            if let Some(Target { at_most, met }) = target {
                let verdict = if *met { "met" } else { "MISSED" };
                write!(out, " (target: at most {at_most}, {verdict})")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::SCENARIOS;

    #[test]
    fn ratios_of_medians_are_judged_against_their_targets() {
        let burst = SCENARIOS.iter().find(|scenario| scenario.name == "burst").unwrap();
        let runs = |values: &[f64]| {
            values.iter().map(|&cpu| Figures::from([(Metric::CpuMicrosPerDelivery, cpu)])).collect()
        };
        let standings = [
            ("belfry", runs(&[9.0, 1.0, 0.5])),
            ("bun", runs(&[1.0, 3.0])),
            ("nats", runs(&[4.0])),
        ];

        let text = Outcome::new(burst, standings.into_iter()).to_string();

        assert!(text.contains("belfry / bun: 0.500 (target: at most 0.7, met)"), "{text}");
        assert!(text.contains("belfry / nats: 0.250 (target: at most 0.2, MISSED)"), "{text}");
    }
}
