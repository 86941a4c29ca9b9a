//! What must hold for a policy to admit a row. It may hold more often than the policy, never less.

use super::values::{Claim, Column, Kind, Source, Value};

/// Beyond this many alternatives, a part of the policy is left out.
const MAX_ALTERNATIVES: usize = 16;

/// The same for the terms of one.
const MAX_TERMS: usize = 32;

#[derive(Clone, Debug)]
pub(super) enum Term {
    Join(Column, Column),
    /// The column has one of these literals, as SQL.
    Among(Column, Vec<String>),
    IsNull(Column),
    /// The column has the value of the claim.
    Names(Column, Claim),
    /// The claim is true.
    Holds(Claim),
}

/// For one of the alternatives, the tables have rows that meet all its terms.
#[derive(Clone, Debug)]
pub(super) struct Condition {
    pub alternatives: Vec<Vec<Term>>,
}

impl Condition {
    /// It stands for whatever is not understood.
    pub(super) fn always() -> Self {
        Self { alternatives: vec![Vec::new()] }
    }

    pub(super) fn never() -> Self {
        Self { alternatives: Vec::new() }
    }

    pub(super) fn of(term: Term) -> Self {
        Self { alternatives: vec![vec![term]] }
    }

    pub(super) fn equal(one: &Value, other: &Value) -> Self {
        if !one.compares_with(other) {
            return Self::always();
        }
        match (one.clone(), other.clone()) {
            (Value::Column(one), Value::Column(other)) => Self::of(Term::Join(one, other)),
            (Value::Column(column), Value::Claim(claim))
            | (Value::Claim(claim), Value::Column(column)) => Self::of(Term::Names(column, claim)),
            (Value::Column(column), Value::Literal(literal))
            | (Value::Literal(literal), Value::Column(column)) => {
                Self::of(Term::Among(column, vec![literal.sql()]))
            }
            (Value::Literal(one), Value::Literal(other)) => {
                let differ = |truth: bool| one.is_bool(truth) && other.is_bool(!truth);
                if differ(true) || differ(false) { Self::never() } else { Self::always() }
            }
            _ => match one.constant_sql().zip(other.constant_sql()) {
                Some((one, other)) => {
                    let sql = format!("({one} = {other})");
                    Self::of(Term::Holds(Claim { sql, kind: Kind::Bool }))
                }
                None => Self::always(),
            },
        }
    }

    /// A list of literals stays one term.
    pub(super) fn among(value: &Value, options: &[Value]) -> Self {
        // Postgres compares them all as one type.
        if !options.iter().all(|option| value.compares_with(option)) {
            return Self::always();
        }
        let literals = options.iter().map(|option| match option {
            Value::Literal(literal) => Some(literal.sql()),
            _ => None,
        });
        match (value, literals.collect::<Option<Vec<_>>>()) {
            (Value::Column(column), Some(literals)) if !literals.is_empty() => {
                Self::of(Term::Among(column.clone(), literals))
            }
            _ => options.iter().map(|it| Self::equal(value, it)).fold(Self::never(), Self::or),
        }
    }

    pub(super) fn or(mut self, other: Self) -> Self {
        self.alternatives.extend(other.alternatives);
        let is_open = self.alternatives.iter().any(Vec::is_empty);
        if is_open || self.alternatives.len() > MAX_ALTERNATIVES { Self::always() } else { self }
    }

    pub(super) fn and(self, other: Self) -> Self {
        if self.alternatives.len() * other.alternatives.len() > MAX_ALTERNATIVES {
            return self;
        }
        let mut alternatives = Vec::new();
        for own in &self.alternatives {
            for others in &other.alternatives {
                alternatives.push(own.iter().chain(others).take(MAX_TERMS).cloned().collect());
            }
        }
        Self { alternatives }
    }
}

impl Term {
    pub(super) fn sources(&self) -> Vec<Source> {
        match self {
            Self::Join(one, other) => vec![one.source, other.source],
            Self::Among(column, _) | Self::IsNull(column) | Self::Names(column, _) => {
                vec![column.source]
            }
            Self::Holds(_) => Vec::new(),
        }
    }
}
