//! What a scenario's subject must reach: a figure, what it is set against, and a bound.

use std::fmt;

use serde::Serialize;

use crate::metric::Metric;

#[derive(Clone, Copy)]
pub(crate) struct Goal {
    /// The contender that it is about, if not the subject.
    pub(crate) rival: Option<&'static str>,
    pub(crate) metric: Metric,
    pub(crate) basis: Basis,
    /// Without one, the comparison is only reported.
    pub(crate) bound: Option<Bound>,
}

/// The subject's figure by itself, or set against that of the rival with this name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Basis {
    Alone,
    Over(&'static str),
    Minus(&'static str),
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

impl Bound {
    pub(crate) fn admits(self, value: f64) -> bool {
        match self {
            Self::AtMost(most) => value <= most,
            Self::AtLeast(least) => value >= least,
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(most) => write!(out, "at most {most}"),
            Self::AtLeast(least) => write!(out, "at least {least}"),
        }
    }
}
