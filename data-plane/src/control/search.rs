//! Which member a node asks next for a session. It does no I/O.
//!
//! A member that hangs costs a whole `control_call`,
//! and a new leader's grace has room for only one.

use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct Search {
    /// The rest of this round.
    untried: VecDeque<String>,
    /// It has had the last session, or was the last to hang.
    suspect: Option<String>,
    /// The member that has named the one being tried.
    informant: Option<String>,
    /// One that named a hanging leader is asked again once in a round, since it may be cut off too.
    has_gone_back: bool,
}

impl Search {
    pub(super) fn next(&mut self, members: impl FnOnce() -> Vec<String>) -> Option<String> {
        if self.informant.is_some() {
            return self.untried.pop_front();
        }
        self.untried.pop_front_if(|next| Some(&*next) == self.suspect.as_ref());
        if self.untried.is_empty() {
            (self.untried, self.has_gone_back) = (members().into(), false);
            if self.untried.len() > 1 && self.untried.front() == self.suspect.as_ref() {
                self.untried.rotate_left(1);
            }
        }
        self.suspect = None;
        self.untried.pop_front()
    }

    pub(super) fn handle_session(&mut self, member: &str) {
        *self = Self { suspect: Some(member.to_owned()), ..Self::default() };
    }

    /// True if `leader` is next. A member that was itself named is not believed.
    pub(super) fn handle_refusal(&mut self, member: &str, leader: Option<&str>) -> bool {
        let leader = leader.filter(|_| self.informant.is_none());
        self.informant = leader.map(|_| member.to_owned());
        leader.inspect(|&leader| self.untried.push_front(leader.to_owned())).is_some()
    }

    pub(super) fn handle_hang(&mut self, member: &str) {
        self.suspect = Some(member.to_owned());
        if let Some(informant) = self.informant.take()
            && !std::mem::replace(&mut self.has_gone_back, true)
        {
            self.untried.push_front(informant);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The members asked while `hung` hangs, and the others name it for the first `stale` times.
    fn asked(members: &[&str], hung: &str, leader: &str, mut stale: usize) -> Vec<String> {
        let (mut search, mut asked) = (Search::default(), Vec::new());
        search.handle_session(hung);
        while asked.len() < 100 {
            let member = search.next(|| members.iter().map(|&it| it.to_owned()).collect()).unwrap();
            asked.push(member.clone());
            if member == hung {
                search.handle_hang(&member);
            } else if let Some(left) = stale.checked_sub(1) {
                stale = left;
                search.handle_refusal(&member, Some(hung));
            } else if member == leader {
                break;
            } else {
                search.handle_refusal(&member, Some(leader));
            }
        }
        asked
    }

    #[test]
    fn a_member_that_hangs_is_never_tried_twice_in_a_row() {
        let members = ["a", "b", "c"];
        for (hung, leader) in members.iter().flat_map(|&hung| members.map(|leader| (hung, leader)))
        {
            for stale in (0..8).filter(|_| hung != leader) {
                let asked = asked(&members, hung, leader, stale);
                assert!(asked[0] != hung && asked.last().unwrap() == leader, "{asked:?}");
                assert!(asked.windows(2).all(|pair| pair != [hung, hung]), "{asked:?}");
            }
        }
    }

    #[test]
    fn a_member_that_keeps_naming_one_that_hangs_does_not_hide_the_others() {
        assert!(asked(&["a", "b", "c"], "a", "none", usize::MAX).contains(&"c".to_owned()));
        assert_eq!(asked(&["a"], "a", "none", 0).len(), 100);
    }
}
