//! Repeats a measurement, and reduces its runs to medians.

use anyhow::Result;

use crate::metric::{Figures, Metric};

/// `round` runs each contender once. Returns each contender's runs.
pub(crate) fn take_turns<const CONTENDERS: usize>(
    rounds: u16,
    mut round: impl FnMut() -> Result<[Figures; CONTENDERS]>,
) -> Result<Vec<Vec<Figures>>> {
    let mut runs = vec![Vec::new(); CONTENDERS];
    for _ in 0..rounds {
        runs.iter_mut().zip(round()?).for_each(|(runs, figures)| runs.push(figures));
    }
    Ok(runs)
}

pub(crate) fn medians(runs: &[Figures]) -> Figures {
    let median = |metric| {
        let values = sorted(runs, metric);
        f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
    };
    runs.iter().take(1).flat_map(Figures::keys).map(|&metric| (metric, median(metric))).collect()
}

/// One metric of every run, from the least to the greatest.
pub(crate) fn sorted(runs: &[Figures], metric: Metric) -> Vec<f64> {
    let mut values: Vec<_> = runs.iter().filter_map(|run| run.get(&metric).copied()).collect();
    values.sort_by(f64::total_cmp);
    values
}
