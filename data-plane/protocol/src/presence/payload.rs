//! Writes states and diffs as JSON, in pieces: Python and Swift hang up on a message over 1 MiB.

use crate::json;

/// A piece ends between two keys once it has this size.
const PIECE_BYTES: usize = 512 * 1024;

/// It ends even within a key rather than pass this size.
const MAX_PIECE_BYTES: usize = 1000 * 1000;

/// The JSON around a key's metas.
const KEY_OVERHEAD: usize = r#""":{"metas":[]},"#.len();

/// Joins sort first, so that a key whose entry is replaced is never absent between two pieces.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Side {
    Joins,
    Leaves,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Item<'a> {
    pub(super) key: &'a str,
    pub(super) side: Side,
    pub(super) arrival: u64,
    pub(super) meta: &'a str,
}

pub(super) fn state(mut items: Vec<Item>) -> (String, Vec<String>) {
    items.sort_unstable();
    let mut pieces = pieces(&items);
    (by_key(pieces.next().unwrap_or_default(), Side::Joins), pieces.map(diff).collect())
}

pub(super) fn diffs(mut items: Vec<Item>) -> Vec<String> {
    items.sort_unstable();
    pieces(&items).map(diff).collect()
}

fn pieces<'a>(mut items: &'a [Item<'a>]) -> impl Iterator<Item = &'a [Item<'a>]> {
    let size = |item: &Item| item.key.len() + item.meta.len() + KEY_OVERHEAD;
    std::iter::from_fn(move || {
        let mut bytes = size(items.first()?);
        let more = items.windows(2).take_while(|pair| {
            bytes += size(&pair[1]);
            bytes <= if pair[0].key == pair[1].key { MAX_PIECE_BYTES } else { PIECE_BYTES }
        });
        items.split_off(..=more.count())
    })
}

fn diff(items: &[Item]) -> String {
    let (joins, leaves) = (by_key(items, Side::Joins), by_key(items, Side::Leaves));
    format!(r#"{{"joins":{joins},"leaves":{leaves}}}"#)
}

fn by_key(items: &[Item], side: Side) -> String {
    let mut object = String::from("{");
    let groups = items.chunk_by(|a, b| (a.key, a.side) == (b.key, b.side));
    for (index, metas) in groups.filter(|metas| metas[0].side == side).enumerate() {
        object.extend([separator(index), &json::quoted(metas[0].key), r#":{"metas":["#]);
        for (index, item) in metas.iter().enumerate() {
            object.extend([separator(index), item.meta]);
        }
        object.push_str("]}");
    }
    object + "}"
}

fn separator(index: usize) -> &'static str {
    if index == 0 { "" } else { "," }
}
