//! A batch: neighbouring broadcasts of one topic, encoded once for each format that anyone reads.
//!
//! Only neighbours are joined, which keeps the order across topics.

use std::collections::VecDeque;

use belfry_protocol::Format;
use bytes::Bytes;

use super::write_set::WriteSet;
use super::{ConnectionId, Publication};

/// A heartbeat's reply cannot overtake a chunk that has begun, so chunks stay about this small.
pub(super) const MAX_BATCH_BYTES: usize = 64 * 1024;

/// An estimate of what a frame adds to its broadcast and topic.
const FRAME_OVERHEAD: usize = 40;

pub(super) struct Batch<'a> {
    pub(super) publications: &'a [Publication],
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
    sender: ConnectionId,
    start: usize,
    end: usize,
    is_skipped: bool,
}

impl<'a> Batch<'a> {
    /// How many publications at the front of `backlog` make one batch.
    pub(super) fn length(backlog: &VecDeque<Publication>) -> usize {
        let mut bytes = 0;
        let joins = |publication: &&Publication| {
            let had_capacity = bytes < MAX_BATCH_BYTES;
            bytes += estimated_size(publication);
            had_capacity && publication.topic == backlog[0].topic
        };
        backlog.iter().take_while(joins).count()
    }

    pub(super) fn new(publications: &'a [Publication]) -> Self {
        Self { publications, encoded: [None, None] }
    }

    /// All of the batch's frames, and how many broadcasts they lack.
    pub(super) fn frames(&mut self, format: Format, writes: &WriteSet) -> (Bytes, usize) {
        let encoded = self.encoded(format, writes);
        (encoded.frames.clone(), encoded.skipped)
    }

    /// The slices around a sender's own frames, and how many broadcasts they lack beside its own.
    pub(super) fn frames_except(
        &mut self,
        sender: ConnectionId,
        format: Format,
        writes: &WriteSet,
    ) -> (Vec<Bytes>, usize) {
        let Encoded { frames, skipped, unwanted } = self.encoded(format, writes);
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

    fn encoded(&mut self, format: Format, writes: &WriteSet) -> &Encoded {
        self.encoded[format as usize].get_or_insert_with(|| {
            let mut frames = Vec::with_capacity(self.publications.iter().map(estimated_size).sum());
            let (mut skipped, mut unwanted) = (0, Vec::new());
            for Publication { topic, broadcast, except, .. } in self.publications {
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
            Encoded { frames: writes.share(frames), skipped, unwanted }
        })
    }
}

fn estimated_size(publication: &Publication) -> usize {
    publication.topic.path.len() + publication.broadcast.size() + FRAME_OVERHEAD
}
