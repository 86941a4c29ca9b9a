//! The official client at the other end of a socket, as far as their ways of rejoining differ.

use axum::http::{HeaderMap, header};

use crate::Ref;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Client {
    /// It may be Dart in a browser, which cannot name itself.
    #[default]
    Unknown,
    JavaScript,
    Python,
    Dart,
    CSharp,
    Kotlin,
    Swift,
}

/// With its quotes.
const GUID_JSON_BYTES: usize = 38;

impl Client {
    pub fn of_handshake(headers: &HeaderMap) -> Self {
        let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
        match Self::named(text("x-client-info").unwrap_or_default()) {
            Self::Unknown => Self::named(text(header::USER_AGENT.as_str()).unwrap_or_default()),
            named => named,
        }
    }

    /// For a client that its handshake has not named. `version` is from the join's payload.
    pub fn of_join(version: Option<&str>, join_ref: &Ref) -> Self {
        let is_guid =
            join_ref.json().len() == GUID_JSON_BYTES && join_ref.json().matches('-').count() == 4;
        match Self::named(version.unwrap_or_default()) {
            Self::Unknown if is_guid => Self::CSharp,
            named => named,
        }
    }

    /// From a product such as `supabase-js-web/2.50.0` or `Python/3.12 websockets/15.0`.
    fn named(text: &str) -> Self {
        let product = text.split('/').next().unwrap_or_default().to_ascii_lowercase();
        let language = product.split(['-', '.']).find_map(|word| match word {
            "js" | "ssr" => Some(Self::JavaScript),
            "py" | "python" => Some(Self::Python),
            "dart" | "flutter" => Some(Self::Dart),
            "csharp" => Some(Self::CSharp),
            "kt" => Some(Self::Kotlin),
            "swift" => Some(Self::Swift),
            _ => None,
        });
        language.unwrap_or_default()
    }

    /// It waits 10 s for a join's reply, and tries again after any refusal.
    pub fn waits_for_full_join(self) -> bool {
        matches!(self, Self::JavaScript | Self::Python)
    }

    /// Only a new socket brings the others' channels back.
    pub fn rejoins_on_error(self) -> bool {
        !matches!(self, Self::CSharp | Self::Kotlin | Self::Swift)
    }

    /// After any payload with `"status":"error"`, it reads nothing for half a minute.
    pub fn freezes_on_error(self) -> bool {
        self == Self::Kotlin
    }

    /// It shows a `system` error to its app, and neither rejoins nor fails the channel.
    pub(crate) fn only_reports_errors(self) -> bool {
        matches!(self, Self::JavaScript | Self::Dart | Self::Swift)
    }

    /// Its `.stream()` fetches the table on each rejoin, and ends for good if that fails.
    pub fn needs_database_to_rejoin(self) -> bool {
        self == Self::Dart
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_are_known_by_the_names_that_they_send() {
        for (text, expected) in [
            ("realtime-js/2.120.1", Client::JavaScript),
            ("supabase-js-web/2.50.0", Client::JavaScript),
            ("Python/3.12 websockets/15.0", Client::Python),
            ("supabase-flutter/2.16.1; platform=ios", Client::Dart),
            ("Dart/3.9 (dart:io)", Client::Dart),
            ("supabase.realtime-csharp/7.4.0", Client::CSharp),
            ("Supabase-KT/3.7.0", Client::Kotlin),
            ("realtime-swift/2.55.1", Client::Swift),
            ("Mozilla/5.0 (X11; Linux x86_64) my-js/1", Client::Unknown),
            ("", Client::Unknown),
        ] {
            assert_eq!(Client::named(text), expected, "{text}");
        }
    }
}
