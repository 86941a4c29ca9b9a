//! The bytes that wait for one socket, and where an urgent frame may go in among them.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};

/// One `send` of copied pieces costs less than a `writev` of them, up to about this size.
const GATHER_BYTES: usize = 64 * 1024;

/// An idle socket keeps room for this many chunks at most.
const IDLE_CAPACITY: usize = 16;

/// Whole frames, or the start of a frame that the next chunk completes.
struct Chunk {
    bytes: Bytes,
    ends_frame: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    chunks: VecDeque<Chunk>,
    /// Leading chunks that nothing may overtake: a frame under way, then urgent frames.
    pinned: usize,
    bytes: usize,
}

impl Queue {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn pinned(&self) -> usize {
        self.pinned
    }

    pub(super) fn push(&mut self, bytes: Bytes, ends_frame: bool) {
        self.bytes += bytes.len();
        self.chunks.push_back(Chunk { bytes, ends_frame });
    }

    pub(super) fn push_urgent(&mut self, frame: Bytes) {
        self.bytes += frame.len();
        self.chunks.insert(self.pinned, Chunk { bytes: frame, ends_frame: true });
        self.pinned += 1;
    }

    /// Drops all that can be dropped without cutting a frame short.
    pub(super) fn abandon(&mut self) {
        self.chunks.truncate(self.pinned);
        self.bytes = self.chunks.iter().map(|chunk| chunk.bytes.len()).sum();
    }

    /// The next bytes to write: one chunk in place, or several small ones copied into `scratch`.
    pub(super) fn peek<'a>(&'a self, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let mut total = 0;
        let fitting = self.chunks.iter().take_while(|chunk| {
            total += chunk.bytes.len();
            total <= GATHER_BYTES
        });
        match fitting.count() {
            0 | 1 => self.chunks.front().map_or(&[], |chunk| &chunk.bytes),
            count => {
                scratch.clear();
                self.chunks
                    .range(..count)
                    .for_each(|chunk| scratch.extend_from_slice(&chunk.bytes));
                scratch
            }
        }
    }

    /// Takes note that the first `written` bytes have gone.
    pub(super) fn advance(&mut self, mut written: usize) {
        self.bytes -= written;
        let mut is_mid_frame = false;
        while written > 0 {
            let Some(chunk) = self.chunks.front_mut() else { break };
            if written < chunk.bytes.len() {
                chunk.bytes.advance(written);
                is_mid_frame = true;
                break;
            }
            written -= chunk.bytes.len();
            is_mid_frame = !chunk.ends_frame;
            self.chunks.pop_front();
            self.pinned = self.pinned.saturating_sub(1);
        }
        if is_mid_frame {
            let frame_end = self.chunks.iter().position(|chunk| chunk.ends_frame);
            self.pinned = self.pinned.max(frame_end.map_or(0, |index| index + 1));
        } else if self.chunks.is_empty() {
            self.chunks.shrink_to(IDLE_CAPACITY);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use belfry_testing::seeded;

    #[derive(Clone, Debug)]
    enum Step {
        Push { length: usize, in_two: bool },
        Urgent,
        Write(usize),
        Abandon,
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            8 => (1..30_usize, any::<bool>()).prop_map(|(length, in_two)| Step::Push { length, in_two }),
            4 => Just(Step::Urgent),
            8 => (1..40_usize).prop_map(Step::Write),
            1 => Just(Step::Abandon),
        ]
    }

    fn write(queue: &mut Queue, wire: &mut String, at_most: usize) {
        let next = queue.peek(&mut Vec::new()).to_vec();
        let next = &next[..next.len().min(at_most)];
        wire.push_str(str::from_utf8(next).unwrap());
        queue.advance(next.len());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn frames_stay_whole_and_urgent_ones_overtake(steps in prop::collection::vec(step(), 0..60)) {
            let (mut queue, mut wire) = (Queue::default(), String::new());
            // The frames that have begun on the wire, then those that have not.
            let (mut begun, mut urgent, mut ordinary) = (String::new(), VecDeque::new(), VecDeque::new());
            for (number, step) in steps.into_iter().enumerate() {
                match step {
                    Step::Push { length, in_two } => {
                        let frame = format!("<{number}{}>", ".".repeat(length));
                        let (start, rest) = frame.split_at(if in_two { 2 } else { 0 });
                        if in_two {
                            queue.push(start.to_owned().into(), false);
                        }
                        queue.push(rest.to_owned().into(), true);
                        ordinary.push_back(frame);
                    }
                    Step::Urgent => {
                        urgent.push_back(format!("[{number}]"));
                        queue.push_urgent(format!("[{number}]").into());
                    }
                    Step::Write(at_most) => write(&mut queue, &mut wire, at_most),
                    Step::Abandon => {
                        queue.abandon();
                        ordinary.clear();
                    }
                }
                while begun.len() < wire.len() {
                    begun += &urgent.pop_front().or_else(|| ordinary.pop_front()).unwrap();
                }
            }
            while queue.bytes() > 0 {
                write(&mut queue, &mut wire, usize::MAX);
            }
            begun.extend(urgent.into_iter().chain(ordinary));
            prop_assert_eq!(wire, begun);
        }
    }
}
