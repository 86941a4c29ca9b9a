//! Subqueries and function bodies: the tables that must have a row for them to give one.

use sqlparser::ast::{
    BinaryOperator, Expr, GroupByExpr, InTarget, JoinConstraint, JoinOperator, OrderByKind, Query,
    Select, SetExpr, SetOperator, TableFactor, TableWithJoins,
};

use super::{Analysis, Test, fails, range};
use crate::lookup::condition::Condition;
use crate::lookup::scope::{Range, Scope, find_in};
use crate::lookup::syntax::{
    arguments, expression_of, identifier, name_parts, only_item, without_parentheses,
};
use crate::lookup::values::Source;

/// The tables of a `FROM` clause, and what its inner joins ask.
type Joined = (Vec<Range>, Condition);

impl Analysis<'_> {
    /// For the query to give a row, whose one value passes `test` if there is one.
    pub(super) fn has_row(
        &mut self,
        query: &Query,
        test: Option<&Test>,
        scope: &Scope,
    ) -> Condition {
        self.part_has_row(query, &query.body, test, scope).unwrap_or_else(Condition::always)
    }

    fn part_has_row(
        &mut self,
        query: &Query,
        part: &SetExpr,
        test: Option<&Test>,
        scope: &Scope,
    ) -> Option<Condition> {
        self.step(|analysis| match part {
            _ if query.with.is_some() => None,
            SetExpr::Query(inner) => Some(analysis.has_row(inner, test, scope)),
            SetExpr::SetOperation { left, op: SetOperator::Union, right, .. } => {
                let test = test.map(Test::without_text);
                let left = analysis.part_has_row(query, left, test.as_ref(), scope)?;
                Some(left.or(analysis.part_has_row(query, right, test.as_ref(), scope)?))
            }
            _ => analysis.select_has_row(query, plain_select(query, part)?, test, scope),
        })
    }

    fn select_has_row(
        &mut self,
        query: &Query,
        select: &Select,
        test: Option<&Test>,
        outer: &Scope,
    ) -> Option<Condition> {
        let item = only_item(&select.projection).zip(test);
        if select.from.is_empty() && select.selection.is_none() {
            return item.map(|(item, test)| self.passes(item, test, outer));
        }
        let (mut ranges, mut condition) = (Vec::new(), Condition::always());
        for tables in &select.from {
            let (more, joins) = self.joined(tables, outer)?;
            ranges.extend(more);
            condition = condition.and(joins);
        }
        let scope = &outer.inner(ranges);
        if let Some(selection) = &select.selection {
            condition = condition.and(self.holds(selection, scope));
        }

        // An aggregate gives a row even where the tables have none.
        let mut listed = select.projection.iter().filter_map(expression_of);
        let mut ordered = match query.order_by.as_ref().map(|order| &order.kind) {
            Some(OrderByKind::Expressions(keys)) => keys.iter(),
            _ => [].iter(),
        };
        let is_by_row = listed.all(|it| self.is_by_row(it, scope))
            && ordered.all(|key| self.is_by_row(&key.expr, scope));
        Some(condition.and(match item {
            Some((item, test)) if is_by_row => self.passes(item, test, scope),
            Some((item, test)) => self.aggregate_passes(item, test, scope)?,
            None => is_by_row.then(Condition::always)?,
        }))
    }

    /// `None` unless it is an aggregate of this query that cannot pass without a row.
    fn aggregate_passes(&mut self, item: &Expr, test: &Test, scope: &Scope) -> Option<Condition> {
        let call = match without_parentheses(item) {
            Expr::BinaryOp { left, op: BinaryOperator::Gt, right } if test.asks_for_truth() => {
                let Expr::Function(call) = without_parentheses(left) else { return None };
                let counts_rows = call.args.to_string() == "(*)" || call.args.to_string() == "(1)";
                let is_any = counts_rows && call.filter.is_none() && right.to_string() == "0";
                return (is_any && self.built_in(call)? == "count").then(Condition::always);
            }
            Expr::Function(call) if call.filter.is_none() => call,
            _ => return None,
        };
        let (name, given) = (self.built_in(call)?, arguments(call)?);
        let (input, test) = match (name.as_str(), &given[..], test) {
            ("coalesce", [first, other], _) if fails(other, test) => {
                return self.step(|analysis| analysis.aggregate_passes(first, test, scope));
            }
            ("array_agg", [input], Test::Contains(item)) => {
                (input, Test::Among(vec![item.clone()]))
            }
            ("min" | "max" | "bool_or", [input], Test::Among(_)) => (input, test.clone()),
            _ => return None,
        };
        Some(self.passes(input, &test, scope))
    }

    /// Whether it is sure to hold no aggregate.
    fn is_by_row(&mut self, expression: &Expr, scope: &Scope) -> bool {
        let is_sure = self.step(|analysis| {
            let parts = match without_parentheses(expression) {
                Expr::Identifier(_) | Expr::CompoundIdentifier(_) | Expr::Value(_) => Vec::new(),
                Expr::Cast { expr, .. } | Expr::UnaryOp { expr, .. } => vec![&**expr],
                Expr::IsTrue(expr) | Expr::IsNull(expr) | Expr::IsNotNull(expr) => vec![&**expr],
                Expr::BinaryOp { left, right, .. } | Expr::AnyOp { left, right, .. } => {
                    vec![&**left, right]
                }
                Expr::In { expr, target: InTarget::List(list), .. } => {
                    list.iter().chain([&**expr]).collect()
                }
                Expr::Array(array) => array.elem.iter().collect(),
                Expr::Function(call)
                    if analysis.callee(call, scope).is_some()
                        || analysis.built_in(call)? == "coalesce" =>
                {
                    arguments(call)?
                }
                _ => return None,
            };
            parts.into_iter().all(|part| analysis.is_by_row(part, scope)).then_some(())
        });
        is_sure.is_some()
    }

    fn joined(&mut self, tables: &TableWithJoins, outer: &Scope) -> Option<Joined> {
        let (mut ranges, mut condition) = self.factor(&tables.relation, outer)?;
        for join in &tables.joins {
            let (more, within) = self.factor(&join.relation, outer)?;
            let left = ranges.len();
            ranges.extend(more);
            let constraint = match &join.join_operator {
                JoinOperator::Join(it) | JoinOperator::Inner(it) | JoinOperator::CrossJoin(it) => {
                    it
                }
                JoinOperator::Left(_) | JoinOperator::LeftOuter(_) => continue,
                _ => return None,
            };
            condition = condition.and(within);
            match constraint {
                // It sees only the tables of its own join.
                JoinConstraint::On(on) => {
                    condition = condition.and(self.holds(on, &outer.inner(ranges.clone())));
                }
                JoinConstraint::Using(names) => {
                    for name in names {
                        let name = name_parts(name)?.pop()?;
                        let [one, other] = [&ranges[..left], &ranges[left..]]
                            .map(|it| find_in(it, &name).flatten());
                        if let Some((one, other)) = one.zip(other) {
                            condition = condition.and(Condition::equal(&one, &other));
                        }
                    }
                }
                JoinConstraint::Natural | JoinConstraint::None => {}
                JoinConstraint::UsingAlias(..) => return None,
            }
        }
        Some((ranges, condition))
    }

    fn factor(&mut self, factor: &TableFactor, outer: &Scope) -> Option<Joined> {
        let (name, alias) = match factor {
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                return self.step(|analysis| analysis.joined(table_with_joins, outer));
            }
            TableFactor::Table { name, alias, args: None, .. } => (name_parts(name)?, alias),
            _ => return None,
        };
        let relations = self.definitions.relations.iter();
        let mut meant = relations.filter(|it| it.name.may_be(&name, outer.search_path));
        let relation = meant.next().filter(|it| !it.name.name.starts_with("pg_"))?;
        if meant.next().is_some() || alias.iter().any(|alias| !alias.columns.is_empty()) {
            return None;
        }
        // A view can show each user other rows, and a foreign table is in no snapshot.
        let is_stored = relation.is_table() || relation.kind == 'm';
        let mut source = None;
        if is_stored && relation.is_open_to_connection {
            source = Some(Source::Table(self.tables.len()));
            self.tables.push(relation);
        } else if is_stored {
            self.closed.push(relation);
        }
        let alias = alias.as_ref().map_or(relation.name.name.clone(), |it| identifier(&it.name));
        let condition = match source.zip(relation.policy.as_ref()) {
            Some((source, policy)) if self.follows_policies && outer.is_subscribers => {
                self.of_policy(policy, (relation, source), outer.search_path)
            }
            _ => Condition::always(),
        };
        Some((vec![range(relation, &alias, source)], condition))
    }
}

/// `part` of `query`, if it is a `SELECT` without groups. What else it may have only takes rows away.
pub(super) fn plain_select<'a>(query: &Query, part: &'a SetExpr) -> Option<&'a Select> {
    let SetExpr::Select(select) = part else { return None };
    let is_ungrouped =
        matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
    let is_plain = query.with.is_none()
        && is_ungrouped
        && select.having.is_none()
        && select.into.is_none()
        && select.named_window.is_empty()
        && !matches!(select.distinct, Some(sqlparser::ast::Distinct::On(_)));
    is_plain.then_some(select)
}
