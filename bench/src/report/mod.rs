//! Everything measured: each scenario's outcome and the conditions, saved as JSON and read back.

mod outcome;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

pub(crate) use self::outcome::Outcome;
use crate::metric::Figures;
use crate::options::Options;
use crate::scenario::scenarios;
use crate::server::Server;
use crate::usage::cores;

const FORMAT: u32 = 1;

#[derive(Default, Serialize)]
pub(crate) struct Report {
    format: u32,
    /// Where results were merged, those of the latest.
    #[serde(flatten)]
    pub(crate) conditions: Conditions,
    scenarios: Vec<Outcome>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Conditions {
    runs: u16,
    seconds: f64,
    cores: usize,
    versions: BTreeMap<Server, String>,
}

#[derive(Deserialize)]
struct SavedFormat {
    #[serde(default)]
    format: u32,
}

/// Only the runs are read back, so that they are judged by today's targets.
#[derive(Deserialize)]
struct Saved {
    #[serde(flatten)]
    conditions: Conditions,
    scenarios: Vec<SavedOutcome>,
}

#[derive(Deserialize)]
struct SavedOutcome {
    name: String,
    contenders: Vec<SavedStanding>,
}

#[derive(Deserialize)]
struct SavedStanding {
    name: String,
    runs: Vec<Figures>,
}

impl Conditions {
    pub(crate) fn new(options: &Options, versions: BTreeMap<Server, String>) -> Self {
        Self {
            runs: options.runs,
            seconds: options.duration.as_secs_f64(),
            cores: cores(),
            versions,
        }
    }
}

impl Report {
    pub(crate) fn new() -> Self {
        Self { format: FORMAT, ..Self::default() }
    }

    /// It replaces an earlier outcome of the same scenario.
    pub(crate) fn add(&mut self, outcome: Outcome) {
        self.scenarios.retain(|earlier| earlier.name != outcome.name);
        self.scenarios.push(outcome);
        self.scenarios.sort_by_key(|outcome| scenarios().position(|it| it.name == outcome.name));
    }

    pub(crate) fn outcomes(&self) -> &[Outcome] {
        &self.scenarios
    }

    pub(crate) fn outcome(&self, name: &str) -> Option<&Outcome> {
        self.scenarios.iter().find(|outcome| outcome.name == name)
    }

    /// Adds the outcomes in a file.
    pub(crate) fn load(&mut self, path: &Path) -> Result<()> {
        let json = fs::read_to_string(path).map_err(Into::into);
        json.and_then(|json| self.merge(&json))
            .with_context(|| format!("cannot load {}", path.display()))
    }

    fn merge(&mut self, json: &str) -> Result<()> {
        let SavedFormat { format } = serde_json::from_str(json)?;
        ensure!(format <= FORMAT, "it has format {format}, and this program reads up to {FORMAT}");
        let saved: Saved = serde_json::from_str(json)?;
        self.conditions = saved.conditions;
        for SavedOutcome { name, contenders } in saved.scenarios {
            let scenario = scenarios().find(|scenario| scenario.name == name);
            let scenario = scenario.with_context(|| format!("there is no scenario {name:?}"))?;
            self.add(Outcome::new(scenario, contenders.into_iter().map(|it| (it.name, it.runs))));
        }
        Ok(())
    }

    /// The file is replaced whole, so an interrupted benchmark leaves the last results intact.
    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        let write = || -> Result<_> {
            let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
            writeln!(file, "{}", self.to_json()?)?;
            Ok(file.persist(path)?)
        };
        write().map(drop).with_context(|| format!("cannot write {}", path.display()))
    }

    pub(crate) fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(self)?)
    }
}

impl fmt::Display for Conditions {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { runs, seconds, cores, versions } = self;
        write!(out, "Medians of {runs} × {seconds} s, or half as long for growth, ")?;
        write!(out, "on {cores} cores shared with the generator")?;
        versions.iter().try_for_each(|(server, version)| write!(out, "\n{server}: {version}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metric::Metric;

    fn saved(figures: &[(&str, f64)]) -> String {
        let mut report = Report::new();
        for &(name, cpu) in figures {
            let scenario = scenarios().find(|scenario| scenario.name == name).unwrap();
            let runs = vec![Figures::from([(Metric::CpuMicrosPerDelivery, cpu)])];
            report.add(Outcome::new(scenario, [("belfry", runs)].into_iter()));
        }
        report.to_json().unwrap()
    }

    #[test]
    fn of_merged_results_the_later_wins() {
        let mut report = Report::new();
        report.merge(&saved(&[("burst", 1.0), ("paced", 2.0)])).unwrap();
        report.merge(&saved(&[("burst", 3.0)])).unwrap();
        assert_eq!(report.to_json().unwrap(), saved(&[("burst", 3.0), ("paced", 2.0)]));
    }

    #[test]
    fn a_newer_format_is_refused() {
        let error = Report::new().merge(r#"{"format": 2}"#).unwrap_err();
        assert!(error.to_string().contains("format 2"), "{error}");
    }
}
