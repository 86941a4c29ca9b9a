//! Runs a scenario: each contender once per round, on a fresh server.
//!
//! A machine's speed drifts, so contenders take turns and the one that goes first rotates.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::metric::{Figures, rounded};
use crate::options::Options;
use crate::report::Outcome;
use crate::scenario::{Contender, Scenario};
use crate::server::{Installation, Server};

pub(crate) struct Runner<'a> {
    options: &'a Options,
    installations: BTreeMap<Server, Installation>,
}

impl<'a> Runner<'a> {
    /// Builds or installs every server first, so that none of that work overlaps a run.
    pub(crate) fn prepare(options: &'a Options) -> Result<Self> {
        let mut installations = BTreeMap::new();
        for Contender { server, .. } in options.scenarios().flat_map(Scenario::contenders) {
            if options.servers.contains(&server) && !installations.contains_key(&server) {
                installations.insert(server, server.install(options.belfry.as_deref())?);
            }
        }
        Ok(Self { options, installations })
    }

    pub(crate) fn versions(&self) -> BTreeMap<Server, String> {
        self.installations.iter().map(|(server, it)| (*server, it.version.clone())).collect()
    }

    /// Returns `None` if none of the chosen servers takes part.
    pub(crate) fn run(&self, scenario: &'static Scenario) -> Result<Option<Outcome>> {
        let contenders: Vec<_> = scenario
            .contenders()
            .filter_map(|contender| Some((contender, self.installations.get(&contender.server)?)))
            .collect();
        if contenders.is_empty() {
            return Ok(None);
        }

        let headline = scenario.workload.headline();
        let rounds = usize::from(self.options.runs);
        let mut runs = vec![Vec::new(); contenders.len()];
        for round in 0..rounds {
            for turn in 0..contenders.len() {
                let index = (round + turn) % contenders.len();
                let (contender, installation) = contenders[index];
                let title = format!("{} {}/{rounds}, {}", scenario.name, round + 1, contender.name);
                let figures = self
                    .run_once(scenario, contender, installation)
                    .with_context(|| format!("{title} failed"))?;
                eprintln!("{title}: {} {}", rounded(figures[&headline]), headline.label());
                runs[index].push(figures);
            }
        }
        let names = contenders.iter().map(|(contender, _)| contender.name);
        Ok(Some(Outcome::new(scenario, names.zip(runs))))
    }

    fn run_once(
        &self,
        scenario: &Scenario,
        contender: Contender,
        installation: &Installation,
    ) -> Result<Figures> {
        let deployment = installation.start()?;
        scenario
            .workload
            .measure(&deployment, contender.dialect, self.options.duration)
            .inspect_err(|_| eprintln!("{}", deployment.log_tails()))
    }
}
