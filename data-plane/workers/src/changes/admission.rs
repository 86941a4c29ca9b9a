//! Turns a node's subscriptions into subscribers of the tables that their bindings cover.
//!
//! All that needs the database comes first, so that losing it halfway leaves nothing half done.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use belfry_postgres::sqlstate::PROGRAM_LIMIT_EXCEEDED;
use belfry_postgres::{DatabaseError, Visibility, sqlstate};
use belfry_proto::{self as proto, GapCause, Outcome};
use belfry_rls::binding::Binding;
use belfry_rls::{
    Accepted, Extent, Failure, PolicyExecutor, Principal, Recipient, Start, SubscriptionId,
    check_role, key_of,
};
use serde_json::Value;
use tokio::time::Instant;
use uuid::Uuid;

use super::outgoing::failed;
use super::registry::{Bound, ServedSubscription};
use super::state::{LaneState, has_start};
use super::warnings::warning;

/// For how long subscriptions are admitted at a time, between two batches of changes.
const SHORTEST_TURN: Duration = Duration::from_millis(50);
const LONGEST_TURN: Duration = Duration::from_secs(1);

/// Pairs of a binding and a table, in all. Each takes about half a kilobyte.
const MAX_SUBSCRIBERS: usize = 2_000_000;

pub(super) struct Admission<'a> {
    pub(super) state: &'a mut LaneState,
}

/// What has been asked of the database in this turn, and need not be again.
#[derive(Default)]
struct Turn {
    /// With the SQLSTATE and the message of a refusal.
    roles: HashMap<Arc<str>, Option<(String, String)>>,
    table_roles: HashSet<(u32, Arc<str>)>,
    extents: HashMap<u32, Extent>,
}

/// The tables that a binding is to have, and its acceptance by those that are new to it.
type Plan = Result<(Vec<u32>, Vec<(u32, Accepted)>), Refused>;

enum Refused {
    /// For good, in words for the client.
    Final(String),
    /// The whole subscription is to be checked in the slow lane.
    TooSlow,
    /// By a fault that can pass, with its SQLSTATE. The subscription has a gap, and comes again.
    ForNow(String),
}

fn is_too_slow(plan: &Plan) -> bool {
    matches!(plan, Err(Refused::TooSlow))
}

impl Admission<'_> {
    /// `fresh` is the start of a binding that has had no change yet. `overhead` is what it took to
    /// get here: a turn lasts about as long, or a slow database would admit one in each.
    pub(super) async fn admit_waiting(
        &mut self,
        executor: &mut PolicyExecutor,
        fresh: &Start,
        overhead: Duration,
    ) -> Result<(), DatabaseError> {
        let (mut turn, mut ends_at) = (Turn::default(), None);
        while let Some(&id) = self.state.queue.front()
            && ends_at.is_none_or(|at| Instant::now() < at)
        {
            if let Some(subscription) = self.state.waiting.get(&id).cloned() {
                if fresh.from < self.state.cursor.kept_from && !has_start(&subscription) {
                    break;
                }
                self.admit(executor, &mut turn, id, subscription, fresh).await?;
                // The first asks much on behalf of all.
                ends_at.get_or_insert(Instant::now() + overhead.clamp(SHORTEST_TURN, LONGEST_TURN));
            }
            self.state.waiting.remove(&id);
            self.state.queue.pop_front();
        }
        Ok(())
    }

    async fn admit(
        &mut self,
        executor: &mut PolicyExecutor,
        turn: &mut Turn,
        id: SubscriptionId,
        subscription: proto::Subscription,
        fresh: &Start,
    ) -> Result<(), DatabaseError> {
        let claims: Value = serde_json::from_str(&subscription.claims).unwrap_or_default();
        // A node of an older release does not say which subscriptions share a socket.
        let socket = if subscription.client == 0 { id.key } else { subscription.client };
        let principal = Principal {
            role: claims["role"].as_str().unwrap_or_default().into(),
            claims: subscription.claims.into(),
            client: key_of((id.link, socket)),
        };
        if executor.has_short_timeout && executor.is_slow_client(principal.client) {
            self.state.move_out(vec![id]);
            return Ok(());
        }
        let budget =
            self.state.registry.budget_of(principal.client, &self.state.worker.lease.tenant.budget);
        let (mut outcomes, mut planned) = (Vec::new(), Vec::new());
        let deadline = Instant::now() + executor.timeout();
        for proto::Binding { id: number, entry, start: stated } in subscription.bindings {
            let binding = match Binding::parse(&serde_json::from_str(&entry).unwrap_or_default()) {
                Ok(binding) => Arc::new(binding),
                Err(error) => {
                    outcomes.push(failed(number, error));
                    continue;
                }
            };
            if executor.has_short_timeout
                && stated.is_none()
                && binding.has_pattern()
                && executor.has_slow_clients()
            {
                self.state.move_out(vec![id]);
                return Ok(());
            }
            let start = match stated.as_ref().map(|stated| self.resume(stated, &binding)) {
                Some(Ok(start)) => Some(start),
                Some(Err(cause)) => {
                    self.state.outgoing.gaps.end(id, cause, "");
                    return Ok(());
                }
                None => (!binding.wants_snapshot).then(|| fresh.clone()),
            };
            let mut bound = Bound {
                entry,
                charge: budget.reserve(0),
                id: number,
                binding,
                start,
                subscribers: Default::default(),
                listed_as: Uuid::new_v4(),
            };
            let plan = self.plan(executor, turn, &principal, &mut bound, deadline).await?;
            if is_too_slow(&plan) {
                executor.note_slow_client(principal.client);
                self.state.move_out(vec![id]);
                return Ok(());
            } else if let Err(Refused::ForNow(sqlstate)) = &plan {
                self.state.outgoing.gaps.end(id, GapCause::Check, sqlstate);
                return Ok(());
            }
            planned.push((plan, bound));
        }
        let (mut bindings, mut warnings) = (Vec::new(), Vec::new());
        for (plan, bound) in &planned {
            let tables = plan.as_ref().map_or(&[][..], |(tables, _)| tables);
            warnings
                .push(self.warn(executor, (&principal, &claims), &bound.binding, tables).await?);
        }
        for ((plan, mut bound), warning) in planned.into_iter().zip(warnings) {
            let is_final = plan.is_err();
            outcomes.push(Outcome { warning, ..self.apply(id, &principal, &mut bound, plan) });
            self.state.cursor.catch_up_from(bound.start.as_ref().map(|start| start.from));
            bindings.extend((!is_final).then_some(bound));
        }
        let (client, since) = (subscription.client, Instant::now());
        let served = ServedSubscription { principal, client, since, bindings };
        self.state.registry.subscriptions.insert(id, served);
        self.state.outgoing.reports.push((id, outcomes));
        Ok(())
    }

    async fn warn(
        &mut self,
        executor: &mut PolicyExecutor,
        (principal, claims): (&Principal, &Value),
        binding: &Binding,
        tables: &[u32],
    ) -> Result<Option<String>, DatabaseError> {
        let LaneState { worker, exclusions, publication, .. } = &mut *self.state;
        let (tenant, place) = (&worker.lease.tenant, (tables, &*worker.lease.database.publication));
        let Some(exclusion) = exclusions.find(executor, (principal, claims), place).await? else {
            return Ok(None);
        };
        let name = publication.name_of(tables[0]);
        if tenant.usage.is_due_to_log("no policy") {
            tracing::warn!(tenant = %tenant.id, role = ?principal.role, table = ?name, "no policy admits a subscriber, which gets no changes");
        }
        // A pattern must not find out the names of tables.
        let table = if binding.is_wildcard() { "any table of the binding" } else { &name };
        Ok(Some(warning(exclusion, &principal.role, table)))
    }

    /// Where a binding goes on that has been served before, if it can.
    fn resume(&self, stated: &proto::Start, binding: &Binding) -> Result<Start, GapCause> {
        let tables = self.state.publication.covered_by(binding, std::iter::empty());
        if self.state.publication.fingerprint(tables.into_iter()) != stated.tables {
            return Err(GapCause::Publication);
        }
        let replay_buffer = self.state.worker.lease.replay_buffer.lock();
        let from = stated
            .position
            .filter(|position| replay_buffer.still_has(position, stated.seen_before))
            .and_then(|position| replay_buffer.own(&position))
            .filter(|&from| from >= replay_buffer.floor());
        Ok(Start {
            from: from.ok_or(GapCause::Stream)?,
            seen: Visibility::read(&stated.snapshot).map_err(|_| GapCause::Stream)?.into(),
            seen_before: stated.seen_before,
            round: self.state.cursor.round,
        })
    }

    /// After the publication has changed.
    pub(super) async fn rebind_all(
        &mut self,
        executor: &mut PolicyExecutor,
    ) -> Result<(), DatabaseError> {
        let (mut turn, ids): (_, Vec<_>) =
            (Turn::default(), self.state.registry.subscriptions.keys().copied().collect());
        for id in ids {
            let Some(mut served) = self.state.registry.subscriptions.remove(&id) else {
                continue;
            };
            let outcome = self.rebind(executor, &mut turn, id, &mut served).await;
            self.state.registry.subscriptions.insert(id, served);
            if outcome? {
                self.state.move_out(vec![id]);
            }
        }
        Ok(())
    }

    /// True if that takes too long, and is left to the slow lane.
    async fn rebind(
        &mut self,
        executor: &mut PolicyExecutor,
        turn: &mut Turn,
        id: SubscriptionId,
        served: &mut ServedSubscription,
    ) -> Result<bool, DatabaseError> {
        let (ServedSubscription { principal, bindings, .. }, mut plans) = (served, Vec::new());
        let deadline = Instant::now() + executor.timeout();
        for bound in bindings.iter_mut() {
            plans.push(self.plan(executor, turn, principal, bound, deadline).await?);
        }
        if plans.iter().any(is_too_slow) {
            return Ok(true);
        }
        for plan in &plans {
            if let Err(Refused::ForNow(sqlstate)) = plan {
                self.state.outgoing.gaps.end(id, GapCause::Check, sqlstate);
                return Ok(false);
            }
        }
        let (mut plans, mut outcomes) = (plans.into_iter(), Vec::new());
        bindings.retain_mut(|bound| {
            let is_news = |plan: &Plan| {
                !plan.as_ref().is_ok_and(|(tables, _)| tables.iter().eq(bound.subscribers.keys()))
            };
            let Some(plan) = plans.next().filter(is_news) else { return true };
            // Its table was made anew, or its list of rows can no longer be kept true.
            let has_other_table = !bound.binding.is_wildcard()
                && plan.as_ref().is_ok_and(|(tables, _)| !tables.is_empty());
            if !bound.subscribers.is_empty() && (has_other_table || bound.binding.wants_snapshot) {
                self.state.outgoing.gaps.end(id, GapCause::Publication, "");
            }
            let is_final = plan.is_err();
            outcomes.push(self.apply(id, principal, bound, plan));
            !is_final
        });
        self.state.outgoing.reports.extend((!outcomes.is_empty()).then_some((id, outcomes)));
        Ok(false)
    }

    async fn plan(
        &mut self,
        executor: &mut PolicyExecutor,
        turn: &mut Turn,
        principal: &Principal,
        bound: &mut Bound,
        deadline: Instant,
    ) -> Result<Plan, DatabaseError> {
        let tables =
            self.state.publication.covered_by(&bound.binding, bound.subscribers.keys().copied());
        let weight = bound.binding.weight() * (1 + tables.len());
        if !bound.charge.try_resize(bound.entry.len() + principal.claims.len() + weight) {
            let cause = "this socket's subscriptions hold too much of the server's memory";
            return Ok(Err(Refused::Final(bound.binding.exception(PROGRAM_LIMIT_EXCEEDED, cause))));
        }
        let mut accepted = Vec::new();
        for &table in tables.iter().filter(|table| !bound.subscribers.contains_key(table)) {
            let outcome = if self.state.worker.subscription_table.rows() >= MAX_SUBSCRIBERS {
                Err(Failure::rejected(
                    PROGRAM_LIMIT_EXCEEDED,
                    "the project has too many subscriptions",
                ))
            } else if bound.binding.keeps_list() && self.state.publication.lacks_actions {
                Err(Failure::invalid(
                    "`snapshot` and `leave` need a publication that publishes insert, update and delete",
                ))
            } else if Instant::now() >= deadline {
                Err(Failure::rejected(
                    sqlstate::QUERY_CANCELED,
                    "the channel's bindings take too long to check",
                ))
            } else {
                self.accept(executor, turn, table, &principal.role, &bound.binding).await
            };
            match outcome {
                Ok(acceptance) => accepted.push((table, acceptance)),
                Err(Failure::Rejected { sqlstate, .. })
                    if executor.has_short_timeout && sqlstate::is_timeout(&sqlstate) =>
                {
                    return Ok(Err(Refused::TooSlow));
                }
                Err(Failure::Rejected { sqlstate, .. }) if sqlstate::is_passing(&sqlstate) => {
                    return Ok(Err(Refused::ForNow(sqlstate)));
                }
                Err(Failure::Rejected { sqlstate, message }) => {
                    bound.charge.resize(0);
                    return Ok(Err(Refused::Final(bound.binding.exception(&sqlstate, &message))));
                }
                Err(Failure::Database(error)) => return Err(error),
            }
        }
        Ok(Ok((tables, accepted)))
    }

    async fn accept(
        &mut self,
        executor: &mut PolicyExecutor,
        turn: &mut Turn,
        table: u32,
        role: &Arc<str>,
        binding: &Binding,
    ) -> Result<Accepted, Failure> {
        if !turn.roles.contains_key(role) {
            let refusal = match check_role(executor, role).await {
                Err(Failure::Rejected { sqlstate, message })
                    if !sqlstate::is_timeout(&sqlstate) =>
                {
                    Some((sqlstate, message))
                }
                checked => checked.map(|()| None).map_err(DatabaseError::from)?,
            };
            turn.roles.insert(role.clone(), refusal);
        }
        if let Some(Some((sqlstate, message))) = turn.roles.get(role) {
            return Err(Failure::rejected(sqlstate, message));
        }
        let table_role = self.state.registry.table_roles.open(table, role);
        if binding.needs_columns() && !turn.table_roles.contains(&(table, role.clone())) {
            match table_role.refresh(executor, &mut self.state.outgoing.gaps).await {
                Err(Failure::Rejected { sqlstate, message })
                    if !executor.has_short_timeout && sqlstate::is_timeout(&sqlstate) =>
                {
                    return Err(DatabaseError::from_server(&sqlstate, &message, None).into());
                }
                refreshed => refreshed?,
            }
            turn.table_roles.insert((table, role.clone()));
        }
        let accepted = table_role.accept(executor, binding).await?;
        if let Some(filter) = &binding.filter {
            if let Entry::Vacant(entry) = turn.extents.entry(table) {
                let publication = &self.state.worker.lease.database.publication;
                entry.insert(Extent::read(executor.connection(), table, publication).await?);
            }
            table_role.check_published(filter, &turn.extents[&table])?;
        }
        Ok(accepted)
    }

    fn apply(
        &mut self,
        subscription: SubscriptionId,
        principal: &Principal,
        bound: &mut Bound,
        plan: Plan,
    ) -> Outcome {
        let (subscription_table, recipient) =
            (&self.state.worker.subscription_table, Recipient { subscription, binding: bound.id });
        let stays =
            |table| plan.as_ref().is_ok_and(|(tables, _)| tables.binary_search(&table).is_ok());
        self.state.registry.table_roles.unbind(
            bound,
            &principal.role,
            subscription_table,
            |table| !stays(table),
        );
        let accepted = match plan {
            Ok((tables, _)) if tables.is_empty() => {
                return failed(bound.id, bound.binding.no_table());
            }
            Ok((_, accepted)) => accepted,
            Err(Refused::Final(error)) => return failed(bound.id, error),
            Err(Refused::TooSlow | Refused::ForNow(_)) => {
                unreachable!("such a subscription has moved or ended")
            }
        };
        for (table, acceptance) in accepted {
            let table_role = self.state.registry.table_roles.open(table, &principal.role);
            let place = table_role.insert(
                recipient,
                bound.binding.clone(),
                principal,
                acceptance,
                bound.start.clone(),
            );
            bound.subscribers.insert(table, place);
            subscription_table.insert(
                bound.listed_as,
                table,
                bound.binding.clone(),
                principal.claims.clone(),
            );
        }
        if bound.start.is_none() {
            self.state.snapshot_queue.push_back(recipient);
        } else if bound.binding.form.is_live {
            self.state.resumed_lists.push(recipient);
        }
        let tables = self.state.publication.fingerprint(bound.subscribers.keys().copied());
        Outcome {
            binding: bound.id,
            start: bound.start.as_ref().map(|start| self.state.cursor.stated(start, tables)),
            ..Outcome::default()
        }
    }
}
