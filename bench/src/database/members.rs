//! Numbered users, each the only member of one room: their rows, their policy and their tokens.

use std::ops::Range;

use anyhow::Result;

use crate::jwt;
use crate::users::UUID_PREFIX;

pub(super) const ROOM_PREFIX: &str = "room-";

/// The claims before and after the user's id. They expire in the year 2100.
pub(super) const CLAIMS: [&str; 2] =
    [r#"{"exp":4102444800,"role":"authenticated","sub":""#, r#""}"#];

pub(super) fn create(members: Range<u64>) -> String {
    format!(
        "create table public.members (user_id uuid, room text, primary key (user_id, room));
         insert into public.members select ('{UUID_PREFIX}' || n)::uuid, '{ROOM_PREFIX}' || n
           from generate_series({}, {} - 1) as n;
         vacuum analyze public.members;
         create policy members_read on realtime.messages for select to authenticated using (
           exists (select from public.members
                   where user_id = (select auth.uid()) and room = (select realtime.topic())))",
        members.start, members.end
    )
}

pub(super) fn token(member: u64, secret: &str) -> Result<String> {
    let [before, after] = CLAIMS;
    jwt::sign(&format!("{before}{UUID_PREFIX}{member}{after}"), secret)
}
