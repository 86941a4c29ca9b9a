//! The baseline, which is Supabase Realtime's method for subscribers without a filter: for each
//! change and each subscriber, take the subscriber's role and claims and look the row up by its key,
//! in a loop inside the database.
//!
//! Only that loop is timed. It has the machine to itself, reads no WAL and delivers nothing.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::shape::Shape;
use crate::database::psql::Psql;
use crate::database::tools::Tools;
use crate::metric::{Figures, Metric};
use crate::usage::CpuMeter;
use crate::users::claims;

pub(super) struct LookUps {
    psql: Psql,
    shape: Shape,
}

impl LookUps {
    pub(super) fn install(tools: &Tools, shape: Shape) -> Result<Self> {
        let mut psql = Psql::open(tools)?;
        psql.run(include_str!("look_ups.sql"))?;
        let rows: Vec<_> = (0..shape.clients()).map(|it| format!("('{}')", claims(it))).collect();
        psql.run(&format!("insert into baseline.subscribers values {}", rows.join(",")))?;
        let mut look_ups = Self { psql, shape };
        look_ups.check(0)?;
        Ok(look_ups)
    }

    /// Checks as many of the rows as fit in `duration`.
    pub(super) fn run(&mut self, numbers: Range<usize>, duration: Duration) -> Result<Figures> {
        let postgres = CpuMeter::start(vec![self.psql.run("select pg_backend_pid()")?.parse()?])?;
        let (start, mut changes) = (Instant::now(), 0.0);
        for number in numbers.take_while(|_| start.elapsed() < duration) {
            self.check(number)?;
            changes += 1.0;
        }
        Ok(Figures::from([
            (Metric::ChangesPerSecond, changes / start.elapsed().as_secs_f64()),
            (Metric::PostgresCpuMicrosPerChange, postgres.read()?.as_secs_f64() * 1e6 / changes),
        ]))
    }

    fn check(&mut self, number: usize) -> Result<()> {
        let admitted: usize =
            self.psql.run(&format!("select baseline.audience({number})"))?.parse()?;
        let expected = self.shape.group_size();
        ensure!(admitted == expected, "{admitted} can select row {number}, and not {expected}");
        Ok(())
    }
}
