//! Turns a pass's decisions into deliveries: one JSON text for each group that is told the same.

use std::cmp::Reverse;
use std::collections::HashMap;

use belfry_postgres::sqlstate::PROGRAM_LIMIT_EXCEEDED;
use belfry_proto::{self as proto, Action, GapCause};

use super::Pass;
use crate::image::Versions;
use crate::index::Place;
use crate::record::Writer;
use crate::{Audiences, Change, Delivery, Gaps, audiences};

/// All the forms of one change. It takes many different `select` lists on a large row to reach this.
const MAX_CHANGE_BYTES: usize = 16 * 1024 * 1024;

/// What a target is sent of a change.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Telling {
    /// A delete, for a row that has left the target's view. It precedes the row's new key.
    Left,
    Whole,
    OldKeyAlone,
}

pub(crate) type Tellings = Vec<(Place, Telling)>;

/// Those that are sent the same JSON.
struct Group {
    telling: Telling,
    example: Place,
    audiences: Audiences,
}

impl Pass<'_> {
    pub(crate) fn write(
        &self,
        changes: &[&Change],
        versions: &[Versions],
        tellings: &[&Tellings],
        gaps: &mut Gaps,
    ) -> Vec<Delivery> {
        let (mut writers, mut deliveries) = (HashMap::new(), Vec::new());
        let (mut last, mut groups) = (&Tellings::new(), Vec::new());
        for ((change, each), tellings) in
            changes.iter().zip(versions).zip(tellings).filter(|(_, tellings)| !tellings.is_empty())
        {
            // A large audience mostly stays the same, and is then worked out and sent only once.
            let before = std::mem::replace(&mut last, *tellings);
            if !std::ptr::eq(before, last) && before != last {
                groups = self.groups(tellings);
            }
            let mut bytes = 0;
            for Group { telling, example, audiences } in &groups {
                if bytes >= MAX_CHANGE_BYTES {
                    gaps.end_audiences(audiences, GapCause::Check, PROGRAM_LIMIT_EXCEEDED);
                    continue;
                }
                let target = &self.targets[*example];
                let writer = writers.entry(target.form).or_insert_with(|| {
                    Writer::new(
                        self.table,
                        &target.binding.form,
                        self.database.max_record_bytes as usize,
                    )
                });
                let written = self.write_one(writer, change, each, *telling);
                bytes += written.data.len();
                deliveries.push(Delivery {
                    position: change.position,
                    change: written,
                    audiences: audiences.clone(),
                });
            }
        }
        deliveries
    }

    fn write_one(
        &self,
        writer: &Writer,
        change: &Change,
        each: &Versions,
        telling: Telling,
    ) -> proto::Change {
        let (action, at) = (change.row.action, change.commit.at_micros);
        let key = || each.old.as_ref().map(|old| old.key_alone(self.table));
        match telling {
            Telling::Whole => writer.write(action, at, each.new.as_ref(), each.old.as_ref()),
            Telling::OldKeyAlone => writer.write(action, at, each.new.as_ref(), key().as_ref()),
            Telling::Left => writer.write(Action::Delete, at, None, key().as_ref()),
        }
    }

    fn groups(&self, tellings: &Tellings) -> Vec<Group> {
        let kind = |&(place, telling): &(Place, Telling)| (telling, self.targets[place].form);
        let mut tellings = tellings.clone();
        tellings.sort_unstable_by_key(|telling| (kind(telling), self.targets[telling.0].recipient));
        let group = |alike: &[(Place, Telling)]| Group {
            telling: alike[0].1,
            example: alike[0].0,
            audiences: audiences(alike.iter().map(|&(place, _)| self.targets[place].recipient)),
        };
        let mut alike: Vec<_> = tellings.chunk_by(|one, other| kind(one) == kind(other)).collect();
        // The rarest forms go last, and are the ones left out if there are too many.
        alike.sort_by_key(|alike| (alike[0].1, Reverse(alike.len())));
        alike.into_iter().map(group).collect()
    }
}
