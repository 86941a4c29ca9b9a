//! What subscribers cost the database while nothing changes, counted in Postgres's own log.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

use super::rig::Rig;
use crate::metric::{Figures, Metric};
use crate::swarm::expect_nothing;

/// For the work of subscribing to end, and for every backend to take the new setting.
const SETTLING: Duration = Duration::from_secs(1);
/// A whole number of periods of the workers' checks, which come every 3 s and every 5 s.
const WINDOW: Duration = Duration::from_secs(15);
const MARK: &str = "select 'window'";

pub(super) fn measure(rig: &mut Rig) -> Result<Figures> {
    rig.psql.run("alter system set log_statement = 'all'; select pg_reload_conf()")?;
    for pause in [SETTLING, WINDOW] {
        rig.swarm.turn_for(pause, expect_nothing)?;
        rig.psql.run(MARK)?;
    }
    let log = fs::read_to_string(&rig.postgres_log).context("cannot read Postgres's log")?;
    let statements = count(&log).context("Postgres logged no statements")?;
    Ok(Figures::from([(Metric::StatementsPerSecond, statements as f64 / WINDOW.as_secs_f64())]))
}

/// The statements between two marks, simple and prepared.
fn count(log: &str) -> Option<usize> {
    let (window, _) = log.split_once(MARK)?.1.split_once(&format!("statement: {MARK}"))?;
    Some(["LOG:  statement: ", "LOG:  execute "].map(|it| window.matches(it).count()).iter().sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_statements_between_the_marks_count() {
        let mark = format!("LOG:  statement: {MARK};\n");
        let two = "LOG:  statement: begin\nLOG:  execute s_1: select\nLOG:  checkpoint starting\n";
        assert_eq!(count(&[two, &mark, two, &mark, two].concat()), Some(2));
        assert_eq!(count(two), None);
    }
}
