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
const PADDING: &str = "x";

/// Lets each team's members read the private channel `team-N`.
pub(crate) const CHANNEL_POLICY: &str = "
    create policy members_read on realtime.messages for select to authenticated using (
      exists (select from public.members
              where user_id = (select auth.uid()) and 'team-' || team = (select realtime.topic())))";

const MEMBER_FUNCTIONS: &str = "
    create function public.is_member(wanted integer) returns boolean
    language sql stable security definer set search_path = '' as $$
      select exists (select from public.members where user_id = auth.uid() and team = wanted)
    $$;
    create function public.finds_member(wanted integer) returns boolean
    language plpgsql stable security definer set search_path = '' as $$
    begin
      perform from public.members where user_id = auth.uid() and team = wanted;
      return found;
    end $$;";

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) policy: Policy,
    pub(crate) filter: Filter,
    pub(crate) subscribers: usize,
    pub(crate) groups: usize,
    /// Transactions are dealt out to the tables, and each subscriber's binding covers them all.
    pub(crate) tables: usize,
    /// Added to each row but those that the table starts with.
    pub(crate) padding_bytes: usize,
    /// What is measured. Subscribers always get inserts too.
    pub(crate) write: Write,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Write {
    Insert,
    /// It keeps the row in its group. Subscribers ask for `leave`, so its old version is judged too.
    Update,
    Delete,
}

#[derive(Clone, Copy)]
pub(crate) enum Policy {
    None,
    True,
    /// Each subscriber is a group.
    Owner,
    /// A subquery on the members.
    Membership,
    /// The same in a `security definer` SQL function.
    MemberFunction,
    /// The same in PL/pgSQL, with the members published.
    MemberProcedure,
}

#[derive(Clone, Copy)]
pub(crate) enum Filter {
    None,
    Owner,
    Team,
    TeamInJson,
    /// Two inequalities that only the team passes.
    TeamInRange,
}

impl Shape {
    /// Each subscriber owns rows of one table, and has no filter.
    pub(crate) const fn owners(subscribers: usize) -> Self {
        let (policy, filter, write) = (Policy::Owner, Filter::None, Write::Insert);
        Self {
            policy,
            filter,
            subscribers,
            groups: subscribers,
            tables: 1,
            padding_bytes: 0,
            write,
        }
    }

    /// In teams of 20, each subscriber with a filter on its team.
    pub(crate) const fn members(subscribers: usize) -> Self {
        let (policy, filter) = (Policy::Membership, Filter::Team);
        Self { policy, filter, groups: subscribers / 20, ..Self::owners(subscribers) }
    }

    /// The subscribers, and the stranger if there is one.
    pub(crate) fn clients(self) -> usize {
        self.subscribers + usize::from(!matches!(self.policy, Policy::None | Policy::True))
    }

    pub(crate) fn group_size(self) -> usize {
        self.subscribers / self.groups
    }

    pub(crate) fn create(self) -> String {
        let Self { subscribers, groups, .. } = self;
        let tables: String =
            (0..self.tables).map(|it| self.create_table(&table_name(it))).collect();
        format!(
            "create table public.members (user_id uuid, team integer, primary key (user_id, team));
             create index on public.members (team);
             insert into public.members select {}, n % {groups}
               from generate_series(0, {subscribers} - 1) as n;
             {MEMBER_FUNCTIONS}
             {tables}
             {};
             vacuum analyze public.members, public.items",
            user_id_sql("n"),
            Self { padding_bytes: 0, ..self }.insert(0..FIRST_ROW),
        )
    }

    fn create_table(self, table: &str) -> String {
        let secure = |condition: &str| {
            format!(
                "alter table public.{table} enable row level security;
                 create policy items_read on public.{table} for select to authenticated
                   using ({condition});"
            )
        };
        let security = match self.policy {
            Policy::None => String::new(),
            Policy::True => secure("true"),
            Policy::Owner => secure("owner = (select auth.uid())"),
            Policy::Membership => secure(&format!(
                "exists (select from public.members
                         where user_id = (select auth.uid()) and members.team = {table}.team)",
            )),
            Policy::MemberFunction => secure("public.is_member(team)"),
            Policy::MemberProcedure => {
                let publish = format!("alter publication {PUBLICATION} add table public.members;");
                secure("public.finds_member(team)") + &publish
            }
        };
        format!(
            "begin;
             create table public.{table}
               (id bigint primary key, owner uuid, team integer, data jsonb, body jsonb);
             create index on public.{table} (owner);
             create index on public.{table} (team);
             {security}
             alter publication {PUBLICATION} add table public.{table};
             commit;"
        )
    }

    /// Updates and deletes are for a shape with one table.
    pub(crate) fn statement(self, write: Write, numbers: Range<usize>) -> String {
        let Range { start, end } = numbers;
        let action = match write {
            Write::Insert => return self.insert(numbers),
            Write::Update => r#"update public.items set data = data || '{"edited": true}'"#,
            Write::Delete => "delete from public.items",
        };
        format!("{action} where id >= {start} and id < {end}")
    }

    pub(crate) fn insert(self, numbers: Range<usize>) -> String {
        let padding = match self.padding_bytes {
            0 => String::new(),
            bytes => format!(", 'padding', repeat('{PADDING}', {bytes})"),
        };
        format!(
            "insert into public.{} select n, {}, team, jsonb_build_object('team', team{padding}), {}
             from generate_series({}, {} - 1) as n, mod(n, {}) as team",
            table_name(numbers.start / numbers.len() % self.tables),
            user_id_sql("team"),
            rows::payload("n"),
            numbers.start,
            numbers.end,
            self.groups,
        )
    }

    pub(crate) fn padding(self) -> String {
        PADDING.repeat(self.padding_bytes)
    }

    /// A row as it is inserted.
    pub(crate) fn record(self, number: usize) -> Value {
        let team = number % self.groups;
        let body = json!({"id": format!("{number:0digits$}", digits = rows::DIGITS)});
        let mut data = json!({"team": team});
        if self.padding_bytes > 0 {
            data["padding"] = json!(self.padding());
        }
        json!({"id": number, "owner": user_id(team), "team": team, "data": data, "body": body})
    }

    pub(crate) fn join_frame(self, client: usize, secret: &str) -> Result<Vec<u8>> {
        let config = json!({"postgres_changes": [self.binding(client)]});
        Ok(phoenix::join_frame("items", &config, &jwt::sign(&claims(client), secret)?))
    }

    pub(crate) fn live_query(self, client: usize) -> Value {
        let mut binding = self.binding(client);
        binding["event"] = json!("*");
        (binding["snapshot"], binding["leave"]) = (json!(true), json!(true));
        binding
    }

    pub(crate) fn binding(self, client: usize) -> Value {
        let group = client % self.groups;
        let table = if self.tables > 1 { "items%" } else { "items" };
        let event = if self.write == Write::Insert { "INSERT" } else { "*" };
        let mut binding = json!({"event": event, "schema": "public", "table": table});
        if self.write == Write::Update {
            binding["leave"] = json!(true);
        }
        binding["filter"] = json!(match self.filter {
            Filter::None => return binding,
            Filter::Owner => format!("owner=eq.{}", user_id(group)),
            Filter::Team => format!("team=eq.{group}"),
            Filter::TeamInJson => format!("data->>team=eq.{group}"),
            Filter::TeamInRange => format!("team=gte.{group},team=lt.{}", group + 1),
        });
        binding
    }
}

fn table_name(number: usize) -> String {
    if number == 0 { "items".to_owned() } else { format!("items_{number}") }
}
