//! A table, its policy and its subscribers.
//!
//! Rows and subscribers are numbered, and both are dealt out to the groups in turn. A subscriber
//! is owed exactly the rows of its group. Where a policy can refuse, one more subscriber is a
//! stranger: it has the first group's filter and no right to any row.

use std::ops::Range;

use anyhow::Result;
use serde_json::{Value, json};

use crate::database::rows;
use crate::jwt;
use crate::users::{claims, user_id, user_id_sql};
use crate::wire::phoenix;

pub(crate) const PUBLICATION: &str = "supabase_realtime";
/// The table holds this many rows before anyone subscribes.
pub(crate) const FIRST_ROW: usize = 50_000;

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) policy: Policy,
    pub(crate) filter: Filter,
    pub(crate) subscribers: usize,
    pub(crate) groups: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Policy {
    None,
    True,
    /// Each subscriber is a group.
    Owner,
    Membership,
}

#[derive(Clone, Copy)]
pub(crate) enum Filter {
    None,
    Owner,
    Team,
    TeamInJson,
}

impl Shape {
    /// The subscribers, and the stranger if there is one.
    pub(crate) fn clients(self) -> usize {
        self.subscribers + usize::from(matches!(self.policy, Policy::Owner | Policy::Membership))
    }

    pub(crate) fn group_size(self) -> usize {
        self.subscribers / self.groups
    }

    pub(crate) fn create(self) -> String {
        let Self { subscribers, groups, .. } = self;
        let secure = |condition| {
            format!(
                "alter table public.items enable row level security;
                 create policy items_read on public.items for select to authenticated
                   using ({condition});"
            )
        };
        let security = match self.policy {
            Policy::None => String::new(),
            Policy::True => secure("true"),
            Policy::Owner => secure("owner = (select auth.uid())"),
            Policy::Membership => secure(
                "exists (select from public.members
                         where user_id = (select auth.uid()) and members.team = items.team)",
            ),
        };
        format!(
            "create table public.members (user_id uuid, team integer, primary key (user_id, team));
             insert into public.members select {}, n % {groups}
               from generate_series(0, {subscribers} - 1) as n;
             create table public.items
               (id bigint primary key, owner uuid, team integer, data jsonb, body jsonb);
             {};
             create index on public.items (owner);
             create index on public.items (team);
             {security}
             vacuum analyze public.members, public.items;
             alter publication {PUBLICATION} add table public.items",
            user_id_sql("n"),
            self.insert(0..FIRST_ROW),
        )
    }

    pub(crate) fn insert(self, numbers: Range<usize>) -> String {
        format!(
            "insert into public.items select n, {}, team, jsonb_build_object('team', team), {}
             from generate_series({}, {} - 1) as n, mod(n, {}) as team",
            user_id_sql("team"),
            rows::payload("n"),
            numbers.start,
            numbers.end,
            self.groups,
        )
    }

    /// A row as a subscriber must get it.
    pub(crate) fn record(self, number: usize) -> Value {
        let team = number % self.groups;
        let body = json!({"id": format!("{number:0digits$}", digits = rows::DIGITS)});
        json!({"id": number, "owner": user_id(team), "team": team, "data": {"team": team}, "body": body})
    }

    pub(crate) fn join_frame(self, client: usize, secret: &str) -> Result<Vec<u8>> {
        let config = json!({"postgres_changes": [self.binding(client)]});
        Ok(phoenix::join_frame("items", &config, &jwt::sign(&claims(client), secret)?))
    }

    pub(crate) fn binding(self, client: usize) -> Value {
        let group = client % self.groups;
        let mut binding = json!({"event": "INSERT", "schema": "public", "table": "items"});
        binding["filter"] = json!(match self.filter {
            Filter::None => return binding,
            Filter::Owner => format!("owner=eq.{}", user_id(group)),
            Filter::Team => format!("team=eq.{group}"),
            Filter::TeamInJson => format!("data->>team=eq.{group}"),
        });
        binding
    }
}
