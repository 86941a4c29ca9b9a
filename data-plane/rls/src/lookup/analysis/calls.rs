//! Calls of the tenant's functions, whose bodies are read with the arguments in place.

use std::rc::Rc;

use sqlparser::ast::{self, ArrayElemTypeDef, DataType, Expr, Query};

use super::queries::plain_select;
use super::{Analysis, STEPS_PER_BODY, Test};
use crate::definitions::Function;
use crate::lookup::condition::Condition;
use crate::lookup::scope::{Range, Scope};
use crate::lookup::syntax::{
    arguments, expression_of, name_parts, parse_body, without_parentheses,
};
use crate::lookup::values::{Kind, Target, Value};

struct Call<'a> {
    function: &'a Function,
    body: Rc<Query>,
    parameters: Range,
    /// An argument that is not understood may give its collation to the others, and to the result.
    has_plain_text: bool,
}

impl<'a> Analysis<'a> {
    /// The name of a function that can only be Postgres's own.
    pub(super) fn built_in(&self, call: &ast::Function) -> Option<String> {
        let is_taken =
            |name: &str| self.definitions.functions.iter().any(|it| it.name.name == name);
        match &name_parts(&call.name)?[..] {
            [name] if !is_taken(name) => Some(name.clone()),
            [schema, name] if schema == "pg_catalog" => Some(name.clone()),
            _ => None,
        }
    }

    pub(super) fn call_passes(
        &mut self,
        call: &ast::Function,
        test: &Test,
        scope: &Scope,
    ) -> Option<Condition> {
        let call = self.enter(call, scope)?;
        let mut test = test.of_converted(Target::of_type(call.function.result));
        if !call.has_plain_text {
            test = test.without_text();
        }
        Some(self.has_row(&call.body, Some(&test), &call.scope(scope)))
    }

    pub(super) fn simple_call(&mut self, call: &ast::Function, scope: &Scope) -> Option<Value> {
        let call = self.enter(call, scope)?;
        if !call.has_plain_text || call.function.is_strict && !call.function.parameters.is_empty() {
            return None;
        }
        let value = self.simple_query(&call.body, &call.scope(scope))?;
        value.passed_as(Target::of_type(call.function.result)?)
    }

    /// The one function that the call can mean, by its index.
    pub(super) fn callee(&self, call: &ast::Function, scope: &Scope) -> Option<usize> {
        let (parts, given) = (name_parts(&call.name)?, arguments(call)?.len());
        let fits = |(_, function): &(usize, &Function)| {
            let most = function.parameters.len();
            function.name.may_be(&parts, scope.search_path)
                && (function.is_variadic || (most - function.defaults..=most).contains(&given))
        };
        let mut fitting = self.definitions.functions.iter().enumerate().filter(fits);
        let (index, function) = fitting.next()?;
        let is_sure = fitting.next().is_none() && (parts.len() > 1 || !function.is_built_in_name);
        (is_sure && !function.is_variadic && function.body.is_some()).then_some(index)
    }

    fn enter(&mut self, call: &ast::Function, scope: &Scope) -> Option<Call<'a>> {
        let index = self.callee(call, scope)?;
        let function = &self.definitions.functions[index];
        let parsed = self.bodies[index].get_or_insert_with(|| {
            self.steps += STEPS_PER_BODY;
            parse_body(function.body.as_ref()?).map(Rc::from)
        });
        let body = parsed.clone()?;

        let mut expressions = arguments(call)?;
        let missing = function.parameters.len() - expressions.len();
        let defaults = function.defaults_sql.as_ref().filter(|_| missing > 0);
        self.steps += defaults.map_or(0, |_| STEPS_PER_BODY);
        let defaults = defaults.map(|sql| parse_body(&format!("select {sql}")));
        if let Some(defaults) = &defaults {
            let defaults = defaults.as_ref()?;
            let items = &plain_select(defaults, &defaults.body)?.projection;
            let last = items.get(items.len().checked_sub(missing)?..)?;
            expressions.extend(last.iter().map(expression_of).collect::<Option<Vec<_>>>()?);
        }
        let given = Vec::from_iter(expressions.iter().map(|it| self.simple(it, scope)));
        let mut passed = function.parameters.iter().zip(&given).zip(expressions);
        let has_plain_text = passed.all(|((parameter, value), expression)| {
            !parameter.has_collation || value.is_some() || is_plain_literal(expression)
        });
        let mut columns = Vec::new();
        for (at, parameter) in function.parameters.iter().enumerate() {
            let target = Target::of_type(parameter.r#type);
            let target = target.filter(|it| has_plain_text || it.kind != Kind::Text);
            let value = given.get(at).cloned().flatten().zip(target);
            let value = value.and_then(|(value, target)| value.passed_as(target));
            columns.push((format!("${}", at + 1), value.clone()));
            columns.push((parameter.name.clone(), value));
        }
        let parameters = Range { name: function.name.name.clone(), columns };
        Some(Call { function, body, parameters, has_plain_text })
    }
}

impl Call<'_> {
    fn scope<'b>(&'b self, caller: &Scope<'b>) -> Scope<'b> {
        Scope {
            outer: None,
            ranges: vec![self.parameters.clone()],
            search_path: self.function.search_path.as_deref().unwrap_or(caller.search_path),
            is_plpgsql: self.function.is_plpgsql,
            is_subscribers: caller.is_subscribers && !self.function.is_definer,
        }
    }
}

/// A null, a text or an array of them, which has the default collation.
fn is_plain_literal(expression: &Expr) -> bool {
    let is_text = |to: &DataType| Target::of_cast(to).is_some_and(|it| it.kind == Kind::Text);
    match without_parentheses(expression) {
        Expr::Value(value) => !matches!(value.value, ast::Value::Placeholder(_)),
        Expr::Array(array) => array.elem.iter().all(is_plain_literal),
        Expr::Cast {
            expr,
            data_type: DataType::Array(ArrayElemTypeDef::SquareBracket(item, _)),
            ..
        } => is_text(item) && is_plain_literal(expr),
        Expr::Cast { expr, data_type, .. } => is_text(data_type) && is_plain_literal(expr),
        _ => false,
    }
}
