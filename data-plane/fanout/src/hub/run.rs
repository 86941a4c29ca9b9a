//! A run: neighbouring broadcasts of one topic, encoded once for each format that anyone reads.
//!
//! Only neighbours are joined, which keeps the order across topics.

use std::collections::VecDeque;

use belfry_protocol::Format;
use bytes::Bytes;

use super::outlets::Outlets;
use super::{Parcel, ReaderId};

/// A heartbeat's reply cannot overtake a chunk that has begun, so chunks stay about this small.
pub(super) const MAX_RUN_BYTES: usize = 64 * 1024;

/// An estimate of what a frame adds to its broadcast and topic.
const FRAME_OVERHEAD: usize = 40;

pub(super) struct Run<'a> {
    pub(super) parcels: &'a [Parcel],
    encoded: [Option<Encoded>; 2],
}

struct Encoded {
    frames: Bytes,
    /// Broadcasts of bytes that this format cannot carry.
    skipped: usize,
    /// Where each sender's own frame lies, for those who do not want it.
    unwanted: Vec<Own>,
}

struct Own {
    sender: ReaderId,
    start: usize,
    end: usize,
    is_skipped: bool,
}

impl<'a> Run<'a> {
    /// How many parcels at the front of `backlog` make one run.
    pub(super) fn length(backlog: &VecDeque<Parcel>) -> usize {
        let mut bytes = 0;
        let joins = |parcel: &&Parcel| {
            let had_room = bytes < MAX_RUN_BYTES;
            bytes += estimated_size(parcel);
            had_room && parcel.topic == backlog[0].topic
        };
        backlog.iter().take_while(joins).count()
    }

    pub(super) fn new(parcels: &'a [Parcel]) -> Self {
        Self { parcels, encoded: [None, None] }
    }

    /// All of the run's frames, and how many broadcasts they lack.
    pub(super) fn frames(&mut self, format: Format, outlets: &Outlets) -> (Bytes, usize) {
        let encoded = self.encoded(format, outlets);
        (encoded.frames.clone(), encoded.skipped)
    }

    /// The slices around a sender's own frames, and how many broadcasts they lack beside its own.
    pub(super) fn frames_except(
        &mut self,
        sender: ReaderId,
        format: Format,
        outlets: &Outlets,
    ) -> (Vec<Bytes>, usize) {
        let Encoded { frames, skipped, unwanted } = self.encoded(format, outlets);
        let (mut slices, mut from, mut skipped) = (Vec::new(), 0, *skipped);
        for &Own { start, end, is_skipped, .. } in
            unwanted.iter().filter(|own| own.sender == sender)
        {
            slices.extend((from < start).then(|| frames.slice(from..start)));
            skipped -= usize::from(is_skipped);
            from = end;
        }
        slices.extend((from < frames.len()).then(|| frames.slice(from..)));
        (slices, skipped)
    }

    fn encoded(&mut self, format: Format, outlets: &Outlets) -> &Encoded {
        self.encoded[format as usize].get_or_insert_with(|| {
            let mut frames = Vec::with_capacity(self.parcels.iter().map(estimated_size).sum());
            let (mut skipped, mut unwanted) = (0, Vec::new());
            for Parcel { topic, broadcast, except, .. } in self.parcels {
                let start = frames.len();
                let is_skipped = !broadcast.append(&mut frames, format, topic);
                skipped += usize::from(is_skipped);
                unwanted.extend(except.map(|sender| Own {
                    sender,
                    start,
                    end: frames.len(),
                    is_skipped,
                }));
            }
            Encoded { frames: outlets.share(frames), skipped, unwanted }
        })
    }
}

fn estimated_size(parcel: &Parcel) -> usize {
    parcel.topic.path.len() + parcel.broadcast.size() + FRAME_OVERHEAD
}
