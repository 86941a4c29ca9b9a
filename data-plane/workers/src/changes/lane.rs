//! The two lanes in which subscriptions are served, each with a position of its own.
//!
//! Every subscription starts in the fast lane, where a check gets little time. One whose filter or
//! policy needs more moves to the slow lane, and goes on there from the change that it stopped at.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Lane {
    #[default]
    Fast,
    Slow,
}

impl Lane {
    pub const ALL: [Self; 2] = [Self::Fast, Self::Slow];

    pub fn other(self) -> Self {
        match self {
            Self::Fast => Self::Slow,
            Self::Slow => Self::Fast,
        }
    }
}
