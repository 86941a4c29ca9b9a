//! Who each client believes is present, by the stock client's rules: a state replaces the view,
//! diffs wait for the first state, and a diff's joins apply before its leaves.
//!
//! Payloads are scanned for `phx_ref`s, since parsing a million metas would outweigh the server.
//! Every client tracks once, so a room has exactly as many refs as clients.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use memchr::memmem::Finder;

use crate::wire::excerpt;

pub(super) struct Rosters {
    views: Vec<View>,
    /// Numbers each ref in the order it was first seen.
    numbers: HashMap<Box<[u8]>, usize>,
    ref_key: Finder<'static>,
    joins_key: Finder<'static>,
    leaves_key: Finder<'static>,
}

#[derive(Clone)]
struct View {
    /// By ref number.
    present: Vec<bool>,
    count: usize,
    /// `None` once a state has arrived.
    held_diffs: Option<Vec<Vec<u8>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Change {
    Join,
    Leave,
}

impl Rosters {
    pub(super) fn new(clients: usize) -> Self {
        let view = View { present: vec![false; clients], count: 0, held_diffs: Some(Vec::new()) };
        Self {
            views: vec![view; clients],
            numbers: HashMap::new(),
            ref_key: Finder::new(br#""phx_ref":""#),
            joins_key: Finder::new(br#""joins":"#),
            leaves_key: Finder::new(br#""leaves":"#),
        }
    }

    /// How many clients see everyone.
    pub(super) fn count_complete(&self) -> usize {
        self.views.iter().filter(|view| view.count == self.views.len()).count()
    }

    pub(super) fn apply_state(&mut self, client: usize, state: &[u8]) -> Result<()> {
        let view = &mut self.views[client];
        view.present.fill(false);
        view.count = 0;
        let held_diffs = view.held_diffs.take().unwrap_or_default();
        self.apply(client, Change::Join, state)?;
        held_diffs.iter().try_for_each(|diff| self.apply_diff(client, diff))
    }

    pub(super) fn apply_diff(&mut self, client: usize, diff: &[u8]) -> Result<()> {
        if let Some(held_diffs) = &mut self.views[client].held_diffs {
            held_diffs.push(diff.to_vec());
            return Ok(());
        }
        let (joins_at, leaves_at) = (self.joins_key.find(diff).zip(self.leaves_key.find(diff)))
            .with_context(|| format!("a diff lacks joins or leaves: {}", excerpt(diff)))?;
        let (first, second) = diff.split_at(joins_at.max(leaves_at));
        let (joins, leaves) = if joins_at < leaves_at { (first, second) } else { (second, first) };
        self.apply(client, Change::Join, joins)?;
        self.apply(client, Change::Leave, leaves)
    }

    fn apply(&mut self, client: usize, change: Change, metas: &[u8]) -> Result<()> {
        let view = &mut self.views[client];
        for key_at in self.ref_key.find_iter(metas) {
            let rest = &metas[key_at + self.ref_key.needle().len()..];
            let phx_ref = &rest[..memchr::memchr(b'"', rest).context("an unterminated phx_ref")?];
            let number = self.numbers.get(phx_ref).copied().unwrap_or_else(|| {
                let number = self.numbers.len();
                self.numbers.insert(phx_ref.into(), number);
                number
            });
            let present = view.present.get_mut(number).context("more refs than tracks")?;
            match change {
                Change::Join => {
                    ensure!(!*present, "{} joined twice", excerpt(phx_ref));
                    view.count += 1;
                }
                Change::Leave => {
                    ensure!(*present, "{} left without having joined", excerpt(phx_ref));
                    view.count -= 1;
                }
            }
            *present = change == Change::Join;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ANN: &str = r#"{"ann":{"metas":[{"phx_ref":"A","user":0}]}}"#;
    const BOB: &str = r#"{"bob":{"metas":[{"user":1,"phx_ref":"B"}]}}"#;

    fn diff(joins: &str, leaves: &str) -> Vec<u8> {
        format!(r#"{{"joins":{joins},"leaves":{leaves}}}"#).into_bytes()
    }

    #[test]
    fn diffs_wait_for_the_state_and_leaves_count() {
        let mut rosters = Rosters::new(2);
        rosters.apply_diff(0, &diff(BOB, "{}")).unwrap();
        assert_eq!(rosters.count_complete(), 0);
        rosters.apply_state(0, ANN.as_bytes()).unwrap();
        assert_eq!(rosters.count_complete(), 1);
        rosters.apply_diff(0, format!(r#"{{"leaves":{ANN},"joins":{{}}}}"#).as_bytes()).unwrap();
        assert_eq!(rosters.count_complete(), 0);
    }

    #[test]
    fn a_repeated_join_or_an_unknown_leave_fails() {
        let mut rosters = Rosters::new(2);
        rosters.apply_state(0, ANN.as_bytes()).unwrap();
        assert!(rosters.apply_diff(0, &diff(ANN, "{}")).is_err());
        assert!(rosters.apply_diff(0, &diff("{}", BOB)).is_err());
    }
}
