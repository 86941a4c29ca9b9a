//! The official clients' rules for rejoining, as their sources have them.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sdk {
    JavaScript,
    Dart,
    CSharp,
    Kotlin,
    Swift,
}

impl Sdk {
    /// For `X-Client-Info`.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::JavaScript => "realtime-js/2",
            Self::Dart => "supabase-flutter/2",
            Self::CSharp => "supabase-csharp/1",
            Self::Kotlin => "supabase-kt/3",
            Self::Swift => "supabase-swift/2",
        }
    }

    /// After `phx_error`. `None` if only a new socket makes it rejoin.
    pub(crate) fn rejoins_after(self) -> Option<Duration> {
        match self {
            Self::JavaScript => Some(Duration::ZERO),
            Self::Dart => Some(Duration::from_secs(1)),
            Self::CSharp | Self::Kotlin | Self::Swift => None,
        }
    }

    /// After its socket has closed. A run shortens it, as it does the server's waits.
    pub(crate) fn reconnects_after_seconds(self) -> f64 {
        match self {
            Self::JavaScript | Self::CSharp => 0.0,
            Self::Dart => 1.0,
            Self::Kotlin | Self::Swift => 7.0,
        }
    }

    /// Dart's rejoin timer fires again after this, and makes it leave its own topic.
    pub(crate) fn gives_join_up_after(self) -> Option<Duration> {
        (self == Self::Dart).then_some(Duration::from_secs(2))
    }

    /// In a row, after which it no longer tries.
    pub(crate) fn refusals_survived(self) -> usize {
        match self {
            Self::JavaScript => usize::MAX,
            Self::Swift => 4,
            Self::Dart | Self::CSharp | Self::Kotlin => 0,
        }
    }

    /// Its next join would carry no ref, so no reply could match it.
    pub(crate) fn survives_close_while_joining(self) -> bool {
        self != Self::Dart
    }

    /// Any payload with `"status":"error"` stops its whole socket for half a minute.
    pub(crate) fn freezes_on_error(self) -> bool {
        self == Self::Kotlin
    }
}
