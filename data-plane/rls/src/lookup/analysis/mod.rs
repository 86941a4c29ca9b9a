//! Reads a policy's text, and the bodies of the functions that it calls, into a [`Condition`].
//!
//! Only what makes a policy stricter is ever left out. Anything that is not understood
//! counts as true.

mod calls;
mod queries;
mod simple;

use std::rc::Rc;

use sqlparser::ast::{
    ArrayElemTypeDef, BinaryOperator, DataType, Expr, FunctionArguments, InTarget, Query,
    UnaryOperator,
};

use super::condition::{Condition, Term};
use super::scope::{Range, Scope};
use super::syntax::{arguments, parse_body, without_parentheses};
use super::values::{Column, Kind, Literal, Source, Target, Value};
use crate::definitions::{Definitions, Relation};

/// Beyond either, an expression is not understood. Real policies take a few hundred steps.
const MAX_STEPS: usize = 20_000;
const MAX_DEPTH: usize = 60;

/// Parsing a body counts as this many steps.
const STEPS_PER_BODY: usize = 500;

pub(super) struct Analysis<'a> {
    definitions: &'a Definitions,
    /// By the index of a function, once it has been parsed.
    bodies: Vec<Option<Option<Rc<Query>>>>,
    /// By [`Source::Table`].
    pub tables: Vec<&'a Relation>,
    /// Those that were named and that the connection cannot read whole.
    pub closed: Vec<&'a Relation>,
    /// Whether the policies of those tables count too.
    follows_policies: bool,
    steps: usize,
    depth: usize,
}

/// What the policy asks of an expression's value.
#[derive(Clone)]
enum Test {
    NotNull,
    /// It equals one of these.
    Among(Vec<Value>),
    /// It is an array with this item.
    Contains(Value),
}

impl Test {
    fn is_true() -> Self {
        Self::Among(vec![Value::Literal(Literal::of_bool(true))])
    }

    fn asks_for_truth(&self) -> bool {
        matches!(self, Self::Among(all) if matches!(&all[..], [Value::Literal(it)] if it.is_bool(true)))
    }

    /// For a value that may have a collation of another's.
    fn without_text(&self) -> Self {
        let is_text = |value: &Value| value.kind().is_none_or(|kind| kind == Kind::Text);
        match self {
            Self::Among(values) if values.iter().any(is_text) => Self::NotNull,
            Self::Contains(value) if is_text(value) => Self::NotNull,
            _ => self.clone(),
        }
    }

    /// For a value that is converted to this type before the test.
    fn of_converted(&self, to: Option<Target>) -> Self {
        let typed = |value: &Value| value.clone().passed_as(to?);
        let test = match self {
            Self::NotNull => None,
            Self::Among(values) => values.iter().map(typed).collect::<Option<_>>().map(Self::Among),
            Self::Contains(value) => typed(value).map(Self::Contains),
        };
        test.unwrap_or(Self::NotNull)
    }
}

impl<'a> Analysis<'a> {
    pub(super) fn new(definitions: &'a Definitions, follows_policies: bool) -> Self {
        Self {
            definitions,
            follows_policies,
            bodies: vec![None; definitions.functions.len()],
            tables: Vec::new(),
            closed: Vec::new(),
            steps: 0,
            depth: 0,
        }
    }

    /// `sql` is an expression on a row of `table`, which `source` stands for.
    pub(super) fn of_policy(
        &mut self,
        sql: &str,
        (table, source): (&Relation, Source),
        search_path: &str,
    ) -> Condition {
        self.steps += STEPS_PER_BODY;
        let ranges = vec![range(table, &table.name.name, Some(source))];
        let scope =
            Scope { outer: None, ranges, search_path, is_plpgsql: false, is_subscribers: true };
        match parse_body(&format!("select {sql}")) {
            Some(query) => self.has_row(&query, Some(&Test::is_true()), &scope),
            None => Condition::always(),
        }
    }

    /// Takes one step further in, unless the policy is too large.
    fn step<T>(&mut self, work: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.steps += 1;
        if self.steps > MAX_STEPS || self.depth >= MAX_DEPTH {
            return None;
        }
        self.depth += 1;
        let outcome = work(self);
        self.depth -= 1;
        outcome
    }

    fn holds(&mut self, expression: &Expr, scope: &Scope) -> Condition {
        self.passes(expression, &Test::is_true(), scope)
    }

    fn passes(&mut self, expression: &Expr, test: &Test, scope: &Scope) -> Condition {
        let expression = without_parentheses(expression);
        let condition = self.step(|analysis| match (analysis.simple(expression, scope), test) {
            (Some(value), Test::Among(options)) => Some(Condition::among(&value, options)),
            (Some(_), _) => None,
            (None, _) => analysis.compound(expression, test, scope),
        });
        condition.unwrap_or_else(Condition::always)
    }

    fn compound(&mut self, expression: &Expr, test: &Test, scope: &Scope) -> Option<Condition> {
        match (expression, test) {
            (Expr::Subquery(query), _) => Some(self.has_row(query, Some(test), scope)),
            (Expr::Function(call), _) => {
                if let (FunctionArguments::Subquery(query), Test::Contains(item)) =
                    (&call.args, test)
                {
                    let is_array = self.built_in(call)? == "array";
                    let test = Test::Among(vec![item.clone()]);
                    return is_array.then(|| self.has_row(query, Some(&test), scope));
                }
                match (self.built_in(call).as_deref(), &arguments(call)?[..]) {
                    (Some("coalesce"), [first, other]) if fails(other, test) => {
                        Some(self.passes(first, test, scope))
                    }
                    _ => self.call_passes(call, test, scope),
                }
            }
            (Expr::Array(array), Test::Contains(item)) => {
                let options = array.elem.iter().map(|it| self.simple(it, scope));
                Some(Condition::among(item, &options.collect::<Option<Vec<_>>>()?))
            }
            (Expr::Cast { expr, data_type: DataType::Array(items), .. }, Test::Contains(_)) => {
                let ArrayElemTypeDef::SquareBracket(item, _) = items else { return None };
                let to = Target::of_cast(item).filter(|to| to.kind != Kind::Enum);
                Some(self.passes(expr, &test.of_converted(to), scope))
            }
            (Expr::Cast { expr, data_type, .. }, _) => {
                let to = Target::of_cast(data_type).filter(|to| to.kind != Kind::Enum);
                Some(self.passes(expr, &test.of_converted(to), scope))
            }
            _ if test.asks_for_truth() => self.predicate(expression, scope),
            _ => None,
        }
    }

    fn predicate(&mut self, expression: &Expr, scope: &Scope) -> Option<Condition> {
        Some(match expression {
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                self.holds(left, scope).and(self.holds(right, scope))
            }
            Expr::BinaryOp { left, op: BinaryOperator::Or, right } => {
                self.holds(left, scope).or(self.holds(right, scope))
            }
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
                let (value, other) = match self.simple(right, scope) {
                    Some(value) => (value, left),
                    None => (self.simple(left, scope)?, right),
                };
                self.passes(other, &Test::Among(vec![value]), scope)
            }
            Expr::AnyOp { left, compare_op: BinaryOperator::Eq, right, .. } => {
                match (without_parentheses(right), self.simple(left, scope)) {
                    (Expr::Subquery(_), _) => return None,
                    (_, Some(item)) => self.passes(right, &Test::Contains(item), scope),
                    (Expr::Array(array), None) => self.is_in(left, &array.elem, scope)?,
                    _ => return None,
                }
            }
            Expr::In { expr, target: InTarget::List(list), negated: false, .. } => {
                self.is_in(expr, list, scope)?
            }
            Expr::In { expr, target: InTarget::Subquery(query), negated: false, .. } => {
                let test = self.simple(expr, scope).map(|value| Test::Among(vec![value]));
                self.has_row(query, test.as_ref(), scope)
            }
            Expr::Exists { subquery, negated: false } => self.has_row(subquery, None, scope),
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => Condition::equal(
                &self.simple(expr, scope)?,
                &Value::Literal(Literal::of_bool(false)),
            ),
            Expr::IsTrue(inner) => self.holds(inner, scope),
            Expr::IsNotNull(inner) => self.passes(inner, &Test::NotNull, scope),
            // A table's column may be null because an outer join has found no row.
            Expr::IsNull(inner) => match self.simple(inner, scope)? {
                Value::Column(column) if column.source == Source::Row => {
                    Condition::of(Term::IsNull(column))
                }
                _ => return None,
            },
            Expr::Case { operand: None, conditions, else_result, .. } => {
                let mut any = match else_result {
                    Some(result) => self.holds(result, scope),
                    None => Condition::never(),
                };
                for branch in conditions {
                    let is_taken = self.holds(&branch.condition, scope);
                    any = any.or(self.holds(&branch.result, scope).and(is_taken));
                }
                any
            }
            _ => return None,
        })
    }

    fn is_in(&mut self, expression: &Expr, list: &[Expr], scope: &Scope) -> Option<Condition> {
        let options = list.iter().map(|it| self.simple(it, scope)).collect::<Option<_>>()?;
        Some(self.passes(expression, &Test::Among(options), scope))
    }
}

/// Whether it is `false` where truth is asked for, or an empty array where an item is.
fn fails(expression: &Expr, test: &Test) -> bool {
    match (without_parentheses(expression), test) {
        (Expr::Cast { expr, .. }, Test::Contains(_)) => fails(expr, test),
        (Expr::Array(array), Test::Contains(_)) => array.elem.is_empty(),
        (Expr::Value(value), Test::Contains(_)) => value.to_string() == "'{}'",
        (Expr::Value(value), _) => test.asks_for_truth() && value.to_string() == "false",
        _ => false,
    }
}

/// Without a `source`, its columns only hide others.
fn range(relation: &Relation, alias: &str, source: Option<Source>) -> Range {
    let columns = relation.columns.iter().map(|attribute| {
        let target = Target::of_type(attribute.r#type);
        let target = target.filter(|it| attribute.is_plain && it.kind != Kind::Json);
        let value = source.zip(target).map(|(source, Target { kind, .. })| {
            Value::Column(Column {
                source,
                name: attribute.name.clone(),
                kind,
                is_cast_to_text: false,
            })
        });
        (attribute.name.clone(), value)
    });
    Range { name: alias.to_owned(), columns: columns.collect() }
}
