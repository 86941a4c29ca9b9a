//! Asks for the shortlists of a batch's versions, and sees that the batch is not too large for them.

use belfry_proto::Action;

use super::{BatchCheck, Outputs};
use crate::Change;
use crate::executor::{Failure, PolicyExecutor};
use crate::image::Image;
use crate::shortlist::{MAX_CANDIDATES, Shortlist, Sources, Wanted};
use crate::versions::{Origin, Versions};

/// For one change.
#[derive(Clone, Default)]
pub(super) struct Listed {
    pub new: Shortlist,
    pub old: Shortlist,
}

impl BatchCheck<'_> {
    /// Empty if the batch has none, and `None` if it is too large.
    pub(super) async fn shortlists(
        &self,
        executor: &mut PolicyExecutor,
        changes: &[(&Change, &Versions<'_>)],
        Outputs { audiences, shortlists, .. }: &mut Outputs<'_>,
    ) -> Result<Option<Vec<Listed>>, Failure> {
        let Self { subscribers, past, snapshot, .. } = *self;
        let Some((shortlists, rule)) = shortlists.as_mut().zip(self.policy.rule()) else {
            return Ok(Some(Vec::new()));
        };
        let (mut wanted, mut places) = (Vec::new(), Vec::new());
        for (at, &(change, each)) in changes.iter().enumerate() {
            let has_past = !matches!(each.origin, Origin::Unknown)
                && snapshot.is_some_and(|it| !it.seen.sees(change.commit.xid));
            let audience = match each.origin {
                Origin::Stream(writer) => audiences.of(writer.position),
                _ => &[],
            };
            for (image, is_old) in
                [(each.new.as_ref(), false), (self.sought_old(change, each), true)]
            {
                let Some(image) = image else { continue };
                wanted.push(Wanted { change, image, is_old, has_past, audience });
                places.push(at);
            }
        }
        let sources = Sources { rule, subscribers, past, snapshot };
        let lists = shortlists.make(executor, &wanted, &sources).await?;

        let all = subscribers.breadth();
        let total: usize =
            lists.iter().map(|it| it.as_ref().map_or(all, |it| it.len().min(all))).sum();
        if total > MAX_CANDIDATES && shortlists.breadth.take().is_some() {
            return Ok(None);
        }
        shortlists.breadth = Some(total.div_ceil(changes.len().max(1)));
        let mut listed = vec![Listed::default(); changes.len()];
        for ((at, version), list) in places.into_iter().zip(&wanted).zip(lists) {
            *(if version.is_old { &mut listed[at].old } else { &mut listed[at].new }) = list;
        }
        Ok(Some(listed))
    }

    /// The old version, if anybody could be told that it has gone.
    pub(super) fn sought_old<'a>(
        &self,
        change: &Change,
        each: &'a Versions,
    ) -> Option<&'a Image<'a>> {
        let is_sought = match change.row.action {
            _ if matches!(each.origin, Origin::Hidden) => false,
            Action::Delete => self.subscribers.has_takers_of_deletes(),
            Action::Update => self.subscribers.has_leavers(),
            Action::Insert => false,
        };
        each.old.as_ref().filter(|_| is_sought)
    }
}
