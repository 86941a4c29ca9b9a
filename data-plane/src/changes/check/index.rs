//! Finds the targets that a row may concern, by the values that they wait for.

use std::collections::HashMap;

use super::image::Image;
use super::subject::Subject;

pub(super) type Key = (Subject, Box<str>);

/// A target's place among those of its table and role.
pub(in crate::changes) type Slot = u32;

/// Every list of slots is sorted.
#[derive(Default)]
pub(super) struct Index {
    by_value: HashMap<Subject, HashMap<Box<str>, Vec<Slot>>>,
    /// Those that any row may concern.
    unkeyed: Vec<Slot>,
    /// The most that have ever waited for one value.
    longest: usize,
}

impl Index {
    pub(super) fn insert(&mut self, slot: Slot, keys: Option<&[Key]>) {
        let Some(keys) = keys else { return insert(&mut self.unkeyed, slot) };
        for (subject, value) in keys.iter().cloned() {
            let slots = self.by_value.entry(subject).or_default().entry(value).or_default();
            insert(slots, slot);
            self.longest = self.longest.max(slots.len());
        }
    }

    /// With the keys that it was inserted with.
    pub(super) fn remove(&mut self, slot: Slot, keys: Option<&[Key]>) {
        let Some(keys) = keys else { return remove(&mut self.unkeyed, slot) };
        for (subject, value) in keys {
            let Some(values) = self.by_value.get_mut(subject) else { continue };
            if let Some(slots) = values.get_mut(value) {
                remove(slots, slot);
                if slots.is_empty() {
                    values.remove(value);
                }
            }
            if values.is_empty() {
                self.by_value.remove(subject);
            }
        }
    }

    /// About the most that one row can concern.
    pub(super) fn breadth(&self) -> usize {
        self.unkeyed.len() + self.longest
    }

    /// Whether the image has all that [`Self::find`] goes by.
    pub(super) fn can_judge(&self, image: &Image) -> bool {
        self.by_value
            .keys()
            .all(|subject| image.current(subject.column) != crate::postgres::Datum::Absent)
    }

    /// Lists that may overlap.
    pub(super) fn find(&self, image: &Image) -> Vec<&[Slot]> {
        let keyed = self
            .by_value
            .iter()
            .filter_map(|(subject, values)| values.get(&*subject.value(image)??));
        keyed.chain([&self.unkeyed]).map(Vec::as_slice).filter(|slots| !slots.is_empty()).collect()
    }
}

fn insert(slots: &mut Vec<Slot>, slot: Slot) {
    if let Err(at) = slots.binary_search(&slot) {
        slots.insert(at, slot);
    }
}

fn remove(slots: &mut Vec<Slot>, slot: Slot) {
    if let Ok(at) = slots.binary_search(&slot) {
        slots.remove(at);
    }
}
