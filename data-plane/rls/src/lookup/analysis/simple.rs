//! Expressions whose value is known exactly: a column, a literal, or a function of the claims.

use sqlparser::ast::{self, BinaryOperator, Expr, Function, Query};

use super::Analysis;
use super::queries::plain_select;
use crate::lookup::scope::Scope;
use crate::lookup::syntax::{arguments, identifier, only_item, without_parentheses};
use crate::lookup::values::{Claim, Kind, Literal, Target, Value};

const CLAIM_SETTINGS: &str = "request.jwt.";

/// A helper that uses its parameter twice doubles the text at each call.
const MAX_CLAIM_BYTES: usize = 4096;

impl Analysis<'_> {
    pub(super) fn simple(&mut self, expression: &Expr, scope: &Scope) -> Option<Value> {
        let value = self.step(|analysis| match without_parentheses(expression) {
            Expr::Identifier(name) => scope.find(&[identifier(name)]),
            Expr::CompoundIdentifier(parts) => {
                scope.find(&Vec::from_iter(parts.iter().map(identifier)))
            }
            Expr::Value(value) => literal(&value.value, scope),
            Expr::Cast { expr, data_type, .. } => {
                analysis.simple(expr, scope)?.cast(Target::of_cast(data_type)?)
            }
            Expr::Subquery(query) => analysis.simple_query(query, scope),
            Expr::BinaryOp { left, op, right } => analysis.operation(left, op, right, scope),
            Expr::Function(call) => match analysis.built_in(call) {
                Some(name) => analysis.built_in_call(&name, call, scope),
                None => analysis.simple_call(call, scope),
            },
            _ => None,
        });
        value.filter(|it| !matches!(it, Value::Claim(claim) if claim.sql.len() > MAX_CLAIM_BYTES))
    }

    /// Of one that has one row, as `(select auth.uid())` does.
    pub(super) fn simple_query(&mut self, query: &Query, scope: &Scope) -> Option<Value> {
        let select = plain_select(query, &query.body)?;
        let has_one_row = select.from.is_empty()
            && select.selection.is_none()
            && query.limit_clause.is_none()
            && query.fetch.is_none();
        let value = self.simple(only_item(&select.projection).filter(|_| has_one_row)?, scope)?;
        // A select list makes text of a literal without a type.
        value.kind().map(|_| value)
    }

    fn operation(
        &mut self,
        left: &Expr,
        operator: &BinaryOperator,
        right: &Expr,
        scope: &Scope,
    ) -> Option<Value> {
        use BinaryOperator::*;
        let kind = match operator {
            Arrow | HashArrow => Kind::Json,
            LongArrow | HashLongArrow => Kind::Text,
            NotEq | Question | AtArrow => Kind::Bool,
            _ => return None,
        };
        let Value::Claim(left) = self.simple(left, scope)? else { return None };
        let right = match (operator, right) {
            // Postgres writes a path back with its type.
            (HashArrow | HashLongArrow, Expr::Cast { expr, .. })
                if matches!(**expr, Expr::Value(_)) =>
            {
                expr
            }
            _ => right,
        };
        let right = self.simple(right, scope)?.constant_sql()?;
        Some(Value::Claim(Claim { sql: format!("({} {operator} {right})", left.sql), kind }))
    }

    fn built_in_call(&mut self, name: &str, call: &Function, scope: &Scope) -> Option<Value> {
        let values = arguments(call)?.into_iter().map(|it| self.simple(it, scope));
        let values: Vec<_> = values.collect::<Option<_>>()?;
        let (name, kind) = match (name, values.first()?) {
            ("current_setting", Value::Literal(it)) if it.text.starts_with(CLAIM_SETTINGS) => {
                ("pg_catalog.current_setting", Kind::Text)
            }
            ("coalesce" | "nullif", Value::Claim(first)) => (name, first.kind),
            _ => return None,
        };
        let texts: Vec<_> = values.iter().map(Value::constant_sql).collect::<Option<_>>()?;
        Some(Value::Claim(Claim { sql: format!("{name}({})", texts.join(", ")), kind }))
    }
}

fn literal(value: &ast::Value, scope: &Scope) -> Option<Value> {
    let literal = match value {
        ast::Value::Placeholder(number) => return scope.find(std::slice::from_ref(number)),
        ast::Value::SingleQuotedString(text) => Literal::new(text, None)?,
        ast::Value::Number(digits, _) if digits.parse::<i32>().is_ok() => {
            Literal::new(digits, Some(Kind::Integer))?
        }
        ast::Value::Boolean(truth) => Literal::of_bool(*truth),
        _ => return None,
    };
    Some(Value::Literal(literal))
}
