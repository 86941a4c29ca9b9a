//! Turns a scenario's runs into medians, ratios and verdicts, as tables or as JSON.

use std::collections::BTreeSet;
use std::fmt;

use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

use crate::goal::{Basis, Bound, Goal};
use crate::metric::{Figures, Metric, rounded};
use crate::runs::{medians, sorted};
use crate::scenario::{Rival, Scenario};

#[derive(Serialize)]
pub(crate) struct Outcome {
    pub(crate) name: &'static str,
    pub(crate) description: &'static str,
    #[serde(skip)]
    pub(crate) subject: &'static str,
    pub(crate) headline: Metric,
    pub(crate) contenders: Vec<Standing>,
    pub(crate) comparisons: Vec<Comparison>,
}

#[derive(Serialize)]
pub(crate) struct Standing {
    pub(crate) name: String,
    pub(crate) medians: Figures,
    runs: Vec<Figures>,
}

/// The subject's median figure: over a rival's, minus a rival's, or by itself.
#[derive(Serialize)]
pub(crate) struct Comparison {
    subject: &'static str,
    pub(crate) metric: Metric,
    pub(crate) over: Option<&'static str>,
    minus: Option<&'static str>,
    pub(crate) value: f64,
    pub(crate) target: Option<Target>,
}

#[derive(Serialize)]
pub(crate) struct Target {
    #[serde(flatten)]
    pub(crate) bound: Bound,
    pub(crate) met: bool,
}

impl Outcome {
    pub(crate) fn new(
        scenario: &Scenario,
        runs: impl Iterator<Item = (impl Into<String>, Vec<Figures>)>,
    ) -> Self {
        let contenders: Vec<_> = runs
            .map(|(name, runs)| Standing { name: name.into(), medians: medians(&runs), runs })
            .collect();
        Self {
            name: scenario.name,
            description: scenario.description,
            subject: scenario.subject.name,
            headline: scenario.headline(),
            comparisons: compare(scenario, &contenders),
            contenders,
        }
    }

    pub(crate) fn misses_a_target(&self) -> bool {
        self.comparisons.iter().flat_map(|it| &it.target).any(|target| !target.met)
    }

    fn table(&self) -> Table {
        let metrics: BTreeSet<_> =
            self.contenders.iter().flat_map(|it| it.medians.keys()).collect();
        let mut table = Table::new();
        table.load_style(presets::ASCII_MARKDOWN);
        table.set_header(
            std::iter::once("server").chain(metrics.iter().map(|metric| metric.label())),
        );
        for standing in &self.contenders {
            let cells = metrics.iter().map(|&metric| {
                let Some(median) = standing.medians.get(metric) else { return String::new() };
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
    let comparison = |Goal { rival, metric, basis, bound }| {
        let subject = rival.unwrap_or(scenario.subject.name);
        let figure_of = |name| {
            let standing = standings.iter().find(|standing| standing.name == name)?;
            standing.medians.get(&metric).copied()
        };
        let own = figure_of(subject)?;
        let (value, over, minus) = match basis {
            Basis::Alone => (own, None, None),
            Basis::Over(rival) => (own / figure_of(rival)?, Some(rival), None),
            Basis::Minus(rival) => (own - figure_of(rival)?, None, Some(rival)),
        };
        // Resident memory can shrink during a run, and a ratio of that says nothing.
        let is_sound = over.is_none() || value > 0.0;
        let target = bound.map(|bound| Target { bound, met: is_sound && bound.admits(value) });
        Some(Comparison { subject, metric, over, minus, value, target })
    };

    let is_in_goals = |rival: &Rival| {
        scenario.goals.iter().any(|goal| {
            goal.rival.is_none()
                && goal.metric == scenario.headline()
                && goal.basis == Basis::Over(rival.contender.name)
        })
    };
    let ratios = scenario.rivals.iter().filter(|rival| !is_in_goals(rival)).map(|rival| Goal {
        rival: None,
        metric: scenario.headline(),
        basis: Basis::Over(rival.contender.name),
        bound: rival.max_ratio.map(Bound::AtMost),
    });
    ratios.chain(scenario.goals.iter().copied()).filter_map(comparison).collect()
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}\n{}", self.name, self.description, self.table())?;
        // Where the lines are about several figures, a bare ratio would not say which.
        let is_mixed = self.comparisons.iter().any(|it| it.metric != self.headline);
        for Comparison { subject, metric, over, minus, value, target } in &self.comparisons {
            let (value, unit) = (rounded(*value), metric.label());
            match (over, minus) {
                (Some(rival), _) if is_mixed => {
                    write!(out, "\n{subject} / {rival}, {unit}: {value}")?
                }
                (Some(rival), _) => write!(out, "\n{subject} / {rival}: {value}")?,
                (_, Some(rival)) => write!(out, "\n{subject} - {rival}: {value} {unit}")?,
                (None, None) => write!(out, "\n{subject}: {value} {unit}")?,
            }
            if let Some(Target { bound, met }) = target {
                let verdict = if *met { "met" } else { "MISSED" };
                write!(out, " (target: {bound}, {verdict})")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scenario::scenarios;

    #[test]
    fn ratios_of_medians_are_judged_against_their_targets() {
        let burst = scenarios().find(|scenario| scenario.name == "burst").unwrap();
        let runs = |values: &[f64]| {
            values.iter().map(|&cpu| Figures::from([(Metric::CpuMicrosPerDelivery, cpu)])).collect()
        };
        let standings = [
            ("belfry", runs(&[9.0, 1.0, 0.5])),
            ("bun", runs(&[2.0, 3.0])),
            ("nats", runs(&[4.0])),
        ];

        let text = Outcome::new(burst, standings.into_iter()).to_string();

        assert!(text.contains("belfry / bun: 0.400 (target: at most 0.4, met)"), "{text}");
        assert!(text.contains("belfry / nats: 0.250 (target: at most 0.2, MISSED)"), "{text}");
    }

    #[test]
    fn floors_and_differences_are_judged_too() {
        for (name, two, one, verdict) in [
            ("link", 9e4, 2e5, "two nodes: 90000 deliveries/s (target: at least 100000, MISSED)"),
            ("link-latency", 2.5, 2.0, "- one node: 0.500 p99 ms (target: at most 1, met)"),
        ] {
            let scenario = scenarios().find(|scenario| scenario.name == name).unwrap();
            let runs = |value| vec![Figures::from([(scenario.headline(), value)])];
            let standings = [("two nodes", runs(two)), ("one node", runs(one))];

            let text = Outcome::new(scenario, standings.into_iter()).to_string();

            assert!(text.contains(verdict), "{text}");
        }
    }
}
