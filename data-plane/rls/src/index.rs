//! Finds the subscribers that a row may concern, by the values that they wait for.

use std::collections::HashMap;

use crate::column_path::ColumnPath;
use crate::image::Image;

pub(crate) type Key = (ColumnPath, Box<str>);

/// A subscriber's place among those of its table and role.
pub type SubscriberId = u32;

/// Every list of places is sorted.
#[derive(Default)]
pub(crate) struct Index {
    by_value: HashMap<ColumnPath, HashMap<Box<str>, Vec<SubscriberId>>>,
    /// Those that any row may concern.
    unkeyed: Vec<SubscriberId>,
    /// The most that have ever waited for one value.
    longest: usize,
}

impl Index {
    pub(crate) fn insert(&mut self, place: SubscriberId, keys: Option<&[Key]>) {
        let Some(keys) = keys else { return insert(&mut self.unkeyed, place) };
        for (subject, value) in keys.iter().cloned() {
            let places = self.by_value.entry(subject).or_default().entry(value).or_default();
            insert(places, place);
            self.longest = self.longest.max(places.len());
        }
    }

    /// With the keys that it was inserted with.
    pub(crate) fn remove(&mut self, place: SubscriberId, keys: Option<&[Key]>) {
        let Some(keys) = keys else { return remove(&mut self.unkeyed, place) };
        for (subject, value) in keys {
            let Some(values) = self.by_value.get_mut(subject) else { continue };
            if let Some(places) = values.get_mut(value) {
                remove(places, place);
                if places.is_empty() {
                    values.remove(value);
                }
            }
            if values.is_empty() {
                self.by_value.remove(subject);
            }
        }
    }

    /// About the most that one row can concern.
    pub(crate) fn breadth(&self) -> usize {
        self.unkeyed.len() + self.longest
    }

    pub(crate) fn has_unkeyed(&self) -> bool {
        !self.unkeyed.is_empty()
    }

    /// Whether the image has all that [`Self::find`] goes by.
    pub(crate) fn can_evaluate(&self, image: &Image) -> bool {
        self.by_value
            .keys()
            .all(|subject| image.current(subject.column) != belfry_postgres::Datum::Absent)
    }

    /// Lists that may overlap.
    pub(crate) fn find(&self, image: &Image) -> Vec<&[SubscriberId]> {
        let keyed = self
            .by_value
            .iter()
            .filter_map(|(subject, values)| values.get(&*subject.value(image)??));
        keyed
            .chain([&self.unkeyed])
            .map(Vec::as_slice)
            .filter(|places| !places.is_empty())
            .collect()
    }
}

fn insert(places: &mut Vec<SubscriberId>, place: SubscriberId) {
    if let Err(at) = places.binary_search(&place) {
        places.insert(at, place);
    }
}

fn remove(places: &mut Vec<SubscriberId>, place: SubscriberId) {
    if let Ok(at) = places.binary_search(&place) {
        places.remove(at);
    }
}
